"""Fitting scorers, each of which becomes ONNX graphs that `guard.detection.scorers` runs.

A scorer turns one inference into an estimated margin. A rival is one way to change a decision, such
as another class. Its gap is how far the logits are from that change, and its slope is how fast a
change of the input closes the gap.

The free scorers need no pass beyond the model's own: the logit margin and the learned
pseudo-margin. The costly scorers, `gradient` and `cascade`, start from a free margin for each pair
of a row and a rival, and replace it for some pairs by one from the gradient. A row's score is the
least of its pairs' margins.
"""
