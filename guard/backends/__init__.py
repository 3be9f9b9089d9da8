"""Runs ONNX graphs in this process, and manages the cores, GPU and memory that they use."""
