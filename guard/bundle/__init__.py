"""The bundle: the folder that calibration writes and serving reads.

folder.py describes its files, and manifest.py its manifest and the format's versions.
"""
