"""Reading, rewriting and writing ONNX graphs. Start with `importing`.

A model is read as three parts. The encoder takes the model's inputs to one tensor of rows, the core
takes those rows to the logits, and the head takes the logits to every output. The `to_*` packages
convert the core for attacks and proofs, and `parity` checks each conversion against the user's own
model.
"""
