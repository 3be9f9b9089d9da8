"""A model and data that fit each other, and the settings of a job on them."""
