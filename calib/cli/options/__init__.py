"""Flags that several commands share, with one module for each group."""
