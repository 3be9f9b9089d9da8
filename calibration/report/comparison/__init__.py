"""Two bundles on the same rows: figures, then words, charts and the page."""
