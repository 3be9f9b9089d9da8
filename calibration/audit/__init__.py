"""`guard audit`: measuring the flag's recall on rows that calibration never saw, without labels."""
