"""Other servers of one ONNX model, each tuned, and on loopback. `launch` starts them."""
