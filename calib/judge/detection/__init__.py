"""Boxes, the layouts in which detectors write them, their labels, and average precision."""
