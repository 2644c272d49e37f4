"""Tensor names: what they reveal without a model, and how they are sorted, shortened and filtered."""

import re
from collections.abc import Iterable
from fnmatch import fnmatchcase

from calib.errors import CalibError, did_you_mean

_DIGITS = re.compile(r"[0-9]+")
_INPUT = re.compile(
    r"((actual|serving_default)_)?(input|data|image|img|x|pixel_values|000_net)s?"
    r"(_?(tensor|image|data|t))?([_.:]?[0-9]{1,2})?(:0)?",
    re.IGNORECASE,
)


def is_numbered(name: str) -> bool:
    """Whether the name is only a counter, which shifts when a layer is added."""
    return name.startswith("(Unnamed ") or name.isdigit()


def looks_like_input(name: str) -> bool:
    return bool(_INPUT.fullmatch(name))


def without_numbers(name: str) -> str:
    return _DIGITS.sub("#", name)


def shortened(name: str, most: int) -> str:
    """Cut in the middle, since names differ most at their ends."""
    return name if len(name) <= most else f"{name[: most // 3]}…{name[most // 3 - most + 1 :]}"


def natural_key(name: str) -> tuple[str, str]:
    """Sorts layer2 before layer10."""
    return _DIGITS.sub(lambda number: number[0].zfill(12), name.lower()), name


def filtered(names: Iterable[str], patterns: Iterable[str]) -> list[str]:
    """The names that contain one of `patterns` or match it as a wildcard. Each pattern must match a name."""
    names = list(names)
    found: set[str] = set()
    for pattern in patterns:
        matches = [name for name in names if pattern in name or fnmatchcase(name, pattern)]
        if not matches:
            hint = did_you_mean(pattern, names[:2000]) or " Give part of a name, or a wildcard like '*Conv*'."
            raise CalibError(f"'{pattern}' matches no tensor.{hint}")
        found.update(matches)
    return [name for name in names if name in found]
