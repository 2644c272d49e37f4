"""Rules that need nothing but the scales."""

from collections.abc import Iterator, Mapping

from calib.audit.commands import MOST_NAMES, Commands, ending_in, repeated
from calib.audit.context import Context
from calib.audit.formatting import decimal
from calib.audit.summary import PLAUSIBLE_RANGES, defect
from calib.findings import Finding, Severity
from calib.table.scale import range_of, to_hex
from calib.table.table import Table, origin_of

_RULES: dict[str, tuple[Severity, str, str]] = {
    "zero": (
        "error",
        "The scale is zero, which can fail the build.",
        "The tensor was zero on every sample, so check the data. If that is expected, give it any range.",
    ),
    "negative": (
        "error",
        "The scale is negative, which no calibrator computes.",
        "If ONNX Runtime wrote the table, convert its calibration.json instead. Otherwise, keep the tensor in float.",
    ),
    "infinite": (
        "error",
        "The scale is infinite, so every finite value rounds to zero.",
        "Look at the first such tensor in the graph. If it holds an attention mask, keep it in float.",
    ),
    "nan": (
        "error",
        "The scale is NaN.",
        "Look for NaN in the data or the weights, and calibrate again. Until then, keep the tensor in float.",
    ),
    "denormal": (
        "warning",
        "The scale is denormal, so every real value is clipped.",
        "This is harmless for a count or an index that was read as a float. Otherwise, keep the tensor in float.",
    ),
    "implausible": (
        "warning",
        "The range {range} is implausibly {size}, since FP16 could not hold it.",
        "Check the preprocessing. If the tensor is a mask or an index, keep it in float.",
    ),
}


def check_scales(table: Table) -> Iterator[Finding]:
    """At most one finding for each tensor. The findings of one rule share their remedy."""
    least, greatest = PLAUSIBLE_RANGES
    kinds = {
        name: defect(scale) or "implausible"
        for name, scale in table.items()
        if not least <= range_of(scale) <= greatest
    }
    remedies = {kind: _remedy(table, kind, kinds) for kind in set(kinds.values())}
    for name, kind in kinds.items():
        severity, message, _ = _RULES[kind]
        range_ = range_of(table[name])
        message = message.format(range=decimal(range_), size="small" if range_ < least else "large")
        yield Finding(f"{kind}-scale", severity, name, message, remedies[kind])


def _remedy(table: Table, kind: str, kinds: Mapping[str, str]) -> str:
    commands, names = Commands.of(table, Context()), [name for name in kinds if kinds[name] == kind]
    if kind == "zero":
        command = commands.convert(*repeated("--set-range", (f"{name}=1" for name in names[:MOST_NAMES])))
    else:
        command = commands.exclude(table, names)
    return ending_in(_RULES[kind][2], command)


def check_repeats(table: Table) -> Iterator[Finding]:
    for name, scales in origin_of(table).repeats.items():
        conflict = len(set(map(to_hex, scales))) > 1
        ranges = ", ".join(decimal(range_of(scale)) for scale in scales[:5])
        how = f"with the ranges {ranges}; calib takes the last" if conflict else "with the same scale"
        message = f"The name appears {len(scales):,} times, {how}."
        remedy = "Keep one line for each tensor."
        yield Finding("duplicate", "error" if conflict else "warning", name, message, remedy)
