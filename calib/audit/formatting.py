"""Formats numbers for people to read."""

import math


def decimal(value: float) -> str:
    """Four significant digits, with an exponent only for very large and very small numbers."""
    return f"{value:,.0f}" if 1e4 <= abs(value) < 1e7 else f"{value:.4g}"


def factor(ratio: float) -> str:
    """A positive ratio: '+3.2%' near 1, and '×255' or '÷15.1' far from it."""
    if ratio >= 2:
        return f"×{_three_digits(ratio)}"
    if ratio <= 0.5:
        return f"÷{_three_digits(1 / ratio)}"
    return f"{'-' if ratio < 1 else '+'}{percent(abs(ratio - 1))}"


def percent(share: float) -> str:
    """A fraction as a percentage, with enough digits that a small one never reads as zero."""
    if share >= 1:
        return f"{decimal(round(100 * share, 0))}%"
    if 1e-7 <= share < 1e-6:
        return f"{100 * share:.6f}".rstrip("0") + "%"
    return f"{100 * share:.{4 if share >= 0.995 else 2}g}%"


def decibels(value: float) -> str:
    return "exact" if value == math.inf else f"{value:.1f} dB"


def _three_digits(value: float) -> str:
    return f"{value:,.0f}" if 999 <= value < 1e7 else f"{value:.3g}"
