"""Making scorers. Each becomes ONNX graphs that `guard.detection.scorers` runs."""
