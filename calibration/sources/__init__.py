"""From a model as its owner has it to ONNX."""
