"""Rewriting an ONNX graph as the few kinds of layer that guard.verification can bound."""
