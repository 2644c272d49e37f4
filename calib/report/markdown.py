"""GitHub's Markdown, in which users' text stays text."""

import re
from collections.abc import Collection, Iterable, Sequence

from calib.text import printable

_WORD = re.compile(r"(?P<before>[(\[]*)(?P<word>`calib [^`]*`|\S+?)(?P<after>[)\],.;:]*)(?=\s|$)")
_PLAIN = re.compile(r"'?[^\W_]+([-'/][^\W_]+)*'?|[-+×÷]?\d[-\d,.]*%?×?|[→…]")


def code(text: str) -> str:
    """Only a code span keeps GitHub from reading HTML, mathematics, mentions, links and emoji."""
    text = printable(text) or " "
    fence = "`" * (1 + max(map(len, re.findall("`+", text)), default=0))
    padding = " " if text.strip(" ") and text.strip("` ") != text else ""
    return f"{fence}{padding}{text}{padding}{fence}"


def prose(sentences: str) -> str:
    """Sentences that may quote users' names. Whatever is neither a plain word nor a number becomes code."""

    def protected(found: re.Match[str]) -> str:
        if _PLAIN.fullmatch(word := found["word"]):
            return found[0]
        unquoted = word[1:-1] if re.fullmatch("'.+'|`calib .*`", word) else word
        return f"{found['before']}{code(unquoted)}{found['after']}"

    return _WORD.sub(protected, printable(sentences))


def table(columns: Sequence[str], rows: Iterable[Sequence[str]], *, right: Collection[int] = ()) -> list[str]:
    """The cells are Markdown already."""

    def line(cells: Sequence[str]) -> str:
        # A table is split at its bars before code spans are read, and the backslash is then dropped.
        return "| " + " | ".join(cell.replace("|", "\\|") for cell in cells) + " |"

    rule = "".join("--:|" if place in right else "---|" for place in range(len(columns)))
    return [line(columns), f"|{rule}", *map(line, rows)]


def details(summary: str, lines: Iterable[str], *, opened: bool = False) -> list[str]:
    """A section that folds. `summary` is read as HTML, so it must hold no text of the user's."""
    return [f"<details{' open' * opened}><summary>{summary}</summary>", "", *lines, "", "</details>"]
