"""What is done about flagged rows, beyond the flag."""
