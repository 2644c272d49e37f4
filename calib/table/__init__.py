"""Calibration tables, and the file formats that hold them. Nothing here imports NumPy at start-up."""
