"""From the logits to every output: a decision rule that explains them all, or a refusal."""
