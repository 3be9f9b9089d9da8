"""Admission and batching. Nothing here knows a transport."""
