"""What a calibration found: `figures` holds the numbers, and `text` and `page` say them."""
