"""Making scorers. Each becomes ONNX graphs that `guard.scorers` runs."""
