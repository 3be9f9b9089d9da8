"""Converting a user's model to ONNX, from torch, transformers, boosters or scikit-learn."""
