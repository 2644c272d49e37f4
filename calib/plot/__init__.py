"""Plots of tables and statistics."""

from calib.plot.of_drift import drift
from calib.plot.of_layers import sensitivity
from calib.plot.of_statistics import heatmap, histogram
from calib.plot.of_tables import compare, ranges, scales

__all__ = ["compare", "drift", "heatmap", "histogram", "ranges", "scales", "sensitivity"]
