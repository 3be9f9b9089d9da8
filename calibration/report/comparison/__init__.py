"""The report of `guard compare`, which attacks two bundles' models on the same rows."""
