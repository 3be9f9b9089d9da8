"""Each job as a short list of steps, read from top to bottom."""
