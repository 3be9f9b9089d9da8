"""A uniform sample of live inputs, for `guard audit`. docs/formats.md describes its folder.

Each row draws a random key, and a day keeps the rows with the lowest. The lowest key that a day
turned away is its cut. Below the lowest cut of several days, no row was turned away on any of them.
So those rows are a uniform sample of all that traffic, however many replicas served it, and however
often they restarted.
"""
