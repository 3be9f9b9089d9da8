"""Converting a tree model to the `Forest` that proofs search. Start with `reading`."""
