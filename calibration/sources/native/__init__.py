"""Models of XGBoost, LightGBM and scikit-learn, written as ONNX and kept for the parity check."""
