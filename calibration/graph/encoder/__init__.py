"""From the inputs of a model, as its clients send them, to one tensor of rows."""
