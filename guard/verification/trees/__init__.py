"""Proofs and adversarial examples for tree ensembles, by branch and bound.

    search.py          The search itself. Start here.
    forest.py          The trees as arrays, as a bundle stores them.
    boxes.py           The sets of rows that the search divides.
    cells.py           From a row and a radius to a box, and from a box to its nearest row.
    neighbourhoods.py  The constraints that a box cannot express, such as an L2 ball.
    walk.py            The leaves that a box reaches.
    screen.py          A quicker first bound for large batches.
    objectives.py      From the decision rule to the sums of leaves that are bounded.
    relaxation.py      The tight bound, by dual decomposition.
    tightening.py      The loop that optimises that bound, and the choice of a split.
    ragged.py          Helpers for ragged arrays.

The dataclasses that a search makes at every step are not frozen, because frozen ones are slower to
create. Nothing assigns to their fields.
"""
