"""Checks on calibration tables: what one holds, how two differ, and what is wrong with one."""
