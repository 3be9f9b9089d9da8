"""Reading tree ensembles for `guard.verification`, and their exact margins."""
