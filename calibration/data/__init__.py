"""Reading rows from files, folders and Python objects, and writing results for each row.

`dataset.load_dataset` reads the rows that a calibration attacks, and `stream.open_stream` reads
data of any size in chunks. Both use the same readers, so the same rows give the same result in any
form. Nothing here needs torch.
"""
