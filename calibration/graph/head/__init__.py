"""The head: the part of a model between its logits and its outputs. Start with `reading`."""
