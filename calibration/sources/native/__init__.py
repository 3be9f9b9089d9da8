"""Models of XGBoost, LightGBM and scikit-learn, written as ONNX. Start with `loading`.

Each library loads its own file, and is kept only for the parity check. A bundle serves our graph,
with the outputs `label` and `probabilities`, so serving needs none of the libraries.
"""
