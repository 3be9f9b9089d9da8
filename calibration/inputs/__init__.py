"""Opening a model and its data, checking that they fit each other, and building the threat model.

Start with `problem.open_problem`, which calls the other modules in order.
"""
