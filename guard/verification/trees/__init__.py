"""Proofs and examples for tree ensembles. Start with search.py.

The dataclasses that a search makes at every step are not frozen, since that would cost a lone row
2% of its time. Nothing assigns to their fields.
"""
