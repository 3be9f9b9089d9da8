"""A graph on torch tensors, so that autograd can differentiate it."""
