"""From a model's outputs to a verdict on each row."""
