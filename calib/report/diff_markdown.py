"""A diff as GitHub's Markdown, for a pull request."""

import re

from calib.audit.commands import ending_in
from calib.audit.diff import Diff
from calib.report.diff_layout import Section, sections
from calib.table.table import origin_of
from calib.text import printable


def diff_markdown(difference: Diff, top: int | None) -> list[str]:
    verdict = difference.parts
    lines = [f"**{verdict.headline}** {_with_names_as_code(verdict.evidence, difference)}".rstrip(), ""]
    if verdict.remedy:
        lines += [ending_in(verdict.remedy, verdict.command and _code(verdict.command)), ""]
    lines += ["| | File | Header | Tensors |", "|---|---|---|--:|"]
    for side, table in (("A", difference.a), ("B", difference.b)):
        origin = origin_of(table)
        header = _cell(table.header) if origin.has_header else "none"
        lines.append(f"| {side} | {_cell(origin.source)} | {header} | {len(table):,} |")
    for place, section in enumerate(sections(difference, top)):
        lines += ["", *_section(section, opened=place == 0)]
    return lines


def _section(section: Section, *, opened: bool) -> list[str]:
    figures = section.figures
    lines = [
        f"<details{' open' * opened}><summary>{section.title}: {section.total:,}</summary>",
        "",
        f"| {' | '.join(section.columns)} |",
        "|" + "--:|" * figures + "---|" * (len(section.columns) - figures),
        *(f"| {' | '.join([*row[:figures], *map(_cell, row[figures:])])} |" for row in section.rows),
    ]
    if section.total > len(section.rows):
        lines += ["", f"... and {section.total - len(section.rows):,} more."]
    return [*lines, "", "</details>"]


def _with_names_as_code(sentences: str, difference: Diff) -> str:
    """A verdict quotes only tensors that B has."""
    quoted = sorted((name for name in difference.b if f"'{name}'" in sentences), key=len, reverse=True)
    pattern = f"'({'|'.join(map(re.escape, quoted))})'"
    return re.sub(pattern, lambda found: _code(found[1]), sentences) if quoted else sentences


def _cell(text: str) -> str:
    # A table is split at its bars before code spans are read, and the backslash is then dropped.
    return _code(text).replace("|", "\\|")


def _code(text: str) -> str:
    """Only a code span keeps GitHub from reading HTML, mathematics, mentions, links and emoji."""
    text = printable(text) or " "
    fence = "`" * (1 + max(map(len, re.findall("`+", text)), default=0))
    padding = " " if text.strip(" ") and text.strip("` ") != text else ""
    return f"{fence}{padding}{text}{padding}{fence}"
