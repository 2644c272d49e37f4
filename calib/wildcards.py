"""The patterns of `--exclude`."""

from collections.abc import Iterable, Mapping
from fnmatch import fnmatchcase

from calib.errors import CalibError, did_you_mean


def matching(patterns: str | Iterable[str], operators: Mapping[str, str]) -> set[str]:
    """The names that `patterns` pick from `operators`, which maps each name to the operator behind it.

    A pattern is tried first as an exact name, since names may hold brackets and stars, then as an operator
    type, and last as a shell wildcard.
    """
    picked: set[str] = set()
    for pattern in [patterns] if isinstance(patterns, str) else patterns:
        found = (
            {pattern} & operators.keys()
            or {name for name, operator in operators.items() if operator == pattern}
            or {name for name in operators if fnmatchcase(name, pattern)}
        )
        if not found:
            raise CalibError(
                f"--exclude '{pattern}' matches nothing. Give an exact name, an operator such as Softmax, "
                f"or a wildcard such as '*head*'.{did_you_mean(pattern, operators)}"
            )
        picked |= found
    return picked
