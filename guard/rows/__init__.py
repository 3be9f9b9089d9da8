"""The one reader of rows: from arrays, frames and the cells of files to what a model takes.

Calibration, `guard score`, `Guard` and `Client` all come through here, so they cannot disagree.
"""
