"""The commands that read data. Each imports its heavy libraries only when it runs."""
