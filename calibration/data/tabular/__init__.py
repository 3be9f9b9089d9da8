"""Tables: CSV, TSV, Parquet and DataFrames. This needs pandas."""
