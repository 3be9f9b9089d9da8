"""The encoder: the part of a model that maps the inputs of its clients to one tensor of rows."""
