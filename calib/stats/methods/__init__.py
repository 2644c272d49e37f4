"""Ways to choose a range from a histogram."""
