"""The flag's real recall, on rows that calibration never saw. Margins need no labels."""
