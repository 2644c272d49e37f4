"""Counting on the GPU."""
