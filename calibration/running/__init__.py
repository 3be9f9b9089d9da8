"""Doing a task on many rows: on every core or on Ray, with each result kept for a later run."""
