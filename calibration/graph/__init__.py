"""The only reader and writer of ONNX graphs. Start with importing.py."""
