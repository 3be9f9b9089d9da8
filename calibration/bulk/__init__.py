"""`guard score` and `guard predict`: scoring data of any size in chunks, without torch."""
