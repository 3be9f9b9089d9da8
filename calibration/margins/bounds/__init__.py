"""Lower bounds on margins, and estimates of them."""
