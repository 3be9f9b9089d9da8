"""Scoring data of any size, a chunk at a time. Nothing here needs torch."""
