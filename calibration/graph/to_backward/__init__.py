"""A model's backward pass as an ONNX graph, which ONNX Runtime runs faster than torch would."""
