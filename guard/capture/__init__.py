"""What a server keeps of live inputs: a uniform sample for audits, and flagged rows for review.

The sample is a bottom-k sample. Each row draws a random key, and a day keeps the rows with the
lowest keys. The lowest key that a day turned away is its cut. Below the lowest cut of several days,
no row was turned away on any of them. So those rows are a uniform sample of all that traffic,
however many replicas served it, and however often they restarted.

`layout` describes the sample's folder, and `review` the folder of flagged inputs.
"""
