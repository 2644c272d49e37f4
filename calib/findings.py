"""The one diagnostic, which lint, the checks on statistics and the explanation of an engine all give."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import astuple, dataclass, fields, replace
from typing import TYPE_CHECKING, Literal

from calib.text import counted, notebook_html, some

if TYPE_CHECKING:
    import pandas as pd

Severity = Literal["error", "warning", "info"]

NO_ACTION = "No action is needed."


@dataclass(frozen=True, slots=True)
class Finding:
    """One problem and its remedy. `tensor` is None if the finding is about the whole table."""

    rule: str
    severity: Severity
    tensor: str | None
    message: str
    remedy: str


class Findings(tuple[Finding, ...]):
    """A tuple of findings that shows itself in a notebook."""

    __slots__ = ()

    def to_frame(self) -> "pd.DataFrame":
        """A DataFrame with a row for each finding."""
        import pandas as pd

        return pd.DataFrame(map(astuple, self), columns=[field.name for field in fields(Finding)])

    def _repr_html_(self) -> str:
        return notebook_html(tally(self), self.to_frame())


def tally(findings: Findings) -> str:
    counts = Counter(finding.severity for finding in findings)
    if not findings:
        return "No findings."
    errors, warnings = counted(counts["error"], "error"), counted(counts["warning"], "warning")
    return f"{errors}, {warnings}, {counts['info']:,} info."


def one_per_rule(findings: Iterable[Finding]) -> list[Finding]:
    """The first finding of each rule, which also names the tensors of the others. One cause can hit hundreds."""
    groups: dict[object, list[Finding]] = {}
    for finding in findings:
        groups.setdefault(finding.rule if finding.tensor else finding, []).append(finding)
    return [
        replace(first, message=f"{first.message} The same is true of {some(others, 3)}.")
        if (others := [each.tensor for each in rest if each.tensor])
        else first
        for first, *rest in groups.values()
    ]
