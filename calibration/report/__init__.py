"""Reports for people and for pipelines: of a calibration, a comparison and a review.

For a calibration, `findings` holds the raw arrays, `figures` turns them into the numbers of
report.json, and `text` and `page` present those.
"""
