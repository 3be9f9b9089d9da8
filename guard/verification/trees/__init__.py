"""Exact verification of tree ensembles. Start with search.py."""
