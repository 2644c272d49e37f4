"""Text files as a source of samples, which a tokenizer turns into a model's inputs."""

import copy
import hashlib
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import cached_property, partial
from itertools import islice, product
from pathlib import Path
from typing import NamedTuple

from calib.data.listing import locate, name_for
from calib.data.sample import Label, Local, Sample, Source, failing
from calib.data.sheet import Columns, Sheet, as_label, delimiter_in, is_number, lines_of, title_key
from calib.data.tokens import Text, TokenizerFile
from calib.errors import CalibError, option
from calib.files import PathLike
from calib.graph.inputs import InputSpec, fixed_batch

# Titles as `title_key` gives them. The first pair is in GLUE's MRPC: "#1 String".
_PAIRS = (
    *(("1string", "2string"), ("text", "textpair"), ("texta", "textb"), ("text1", "text2")),
    *(("sentence1", "sentence2"), ("sentencea", "sentenceb"), ("question1", "question2")),
    ("premise", "hypothesis"),
    *product(("query", "question"), ("document", "doc", "passage", "context", "sentence", "text", "answer")),
)
_SINGLES = ("text", "texta", "sentence", "content", "review", "comment", "question", "query", "prompt")
# Such a column may be the second text of a pair, so it is never passed over in silence.
_MORE_TEXT = re.compile(r".*(text|sentence|doc|passage|answer|response|completion|positive|negative)(?!id).*")


class Line(NamedTuple):
    number: int
    text: Text
    label: Label = None


class Texts(Source):
    def __init__(
        self, paths: Sequence[PathLike], datadirs: Sequence[PathLike], tokenizer: PathLike, columns: Columns
    ) -> None:
        super().__init__(name_for(paths))
        self._tokenizer = TokenizerFile(tokenizer)
        self.preprocessing = str(self._tokenizer)
        self._inputs: Sequence[InputSpec] = ()
        self._encoder = self._tokenizer.encoder(())
        self._paths = [locate(path, datadirs) or Path(path) for path in paths]
        self._lines: list[tuple[Path, Line]] = []
        for path in self._paths:
            lines, error = _read_texts(path, columns)
            self._lines += [(path, line) for line in lines]
            self.label_error = self.label_error or error
        if not self._lines:
            raise CalibError(f"{self.name} holds no text. Give one sentence per line.")

    @property
    def count(self) -> int:
        return len(self._lines)

    @property
    def files(self) -> Iterator[PathLike]:
        return iter([*self._paths, *self._tokenizer.files])

    def for_inputs(self, inputs: Sequence[InputSpec]) -> "Texts":
        texts = self._with(inputs, None)
        return texts.of_one_shape() if (fixed_batch(inputs) or 1) > 1 else texts

    def of_one_shape(self) -> "Texts":
        return self if self._encoder.length else self._padded

    def samples(self) -> Iterator[Sample]:
        for path, (number, text, label) in self._lines:
            name = f"{path}, line {number}"
            try:
                "".join(text).encode()
            except UnicodeEncodeError:
                error = f"{name} is not UTF-8. Save the file as UTF-8, or pass {option('skip_bad')}."
                yield Sample(name, failing(error), label)
            else:
                yield Sample(name, Local(partial(self._encoder, text, name)), label)

    def identity(self, through: Sample | None = None) -> str:
        digest = hashlib.sha256()
        for _, line in islice(self._lines, through.position + 1 if through else None):
            digest.update(ascii(line.text).encode())
        return digest.hexdigest()

    @cached_property
    def _padded(self) -> "Texts":
        """Padded to the longest text overall, so that padding does not depend on which samples are selected."""
        longest = 1
        for sample in self.samples():
            with suppress(CalibError):  # It is reported when it is read.
                longest = max(
                    longest, *(len(each) for each in dict(sample.load()).values() if each.ndim == 1)
                )
        return self._with(self._inputs, longest)

    def _with(self, inputs: Sequence[InputSpec], length: int | None) -> "Texts":
        texts = copy.copy(self)
        vars(texts).pop("_padded", None)
        texts._inputs, texts._encoder = inputs, self._tokenizer.encoder(inputs, length)
        return texts


def _read_texts(path: Path, columns: Columns) -> tuple[list[Line], str | None]:
    """The file's texts, and the error to raise if their labels are needed but ambiguous."""
    if path.is_dir():
        raise CalibError(f"{path} is a folder, and a tokenizer takes text files. Give the files in it.")
    lines, suffix = lines_of(path), path.suffix.lower()
    filled = [(number, line.strip()) for number, line in enumerate(lines, start=1) if line.strip()]
    titles = {*_SINGLES, *(title for pair in _PAIRS for title in pair), *columns.keys}
    head = [line for _, line in filled[:200]]
    # A header shows a table, whatever the file is called.
    first = re.split(r"[,;|]", head[0]) if head else []
    has_header = len(first) > 1 and " " not in head[0] and not titles.isdisjoint(map(title_key, first))
    if suffix == ".csv" or has_header or (columns.data and suffix != ".tsv"):
        delimiter = delimiter_in(lines, titles.__contains__) or ","
    elif suffix == ".tsv" or all("\t" in line for line in head):
        delimiter = "\t"
    else:
        return [Line(number, (line,)) for number, line in filled], None
    sheet = Sheet.parse(path, lines, delimiter, titles.__contains__)
    if not sheet.rows:
        return [], None
    sheet.check_widths("A file of plain sentences must end in .txt.")
    if len(columns.data) > 2:
        raise CalibError(f"A tokenizer takes one text or a pair. Name one or two with {option('column')}.")
    taken = [sheet.column(name) for name in columns.data] or _text_columns(sheet)
    label, error = sheet.label_column(taken, columns.label)
    return [
        Line(row.number, text, None if label is None else as_label(row.cell(label)))
        for row in sheet.rows
        if any(text := tuple(map(row.cell, taken)))
    ], error


def _text_columns(sheet: Sheet) -> list[int]:
    """The columns with usual titles, or else the only one that can hold text."""
    keys = list(map(title_key, sheet.titles))
    for pair in _PAIRS:
        if set(pair) <= set(keys):
            return [keys.index(title) for title in pair]
    found = [
        column for column in range(sheet.width) if not sheet.is_label(column) and _is_text(sheet, column)
    ]
    if titled := [column for column, key in enumerate(keys) if key in _SINGLES]:
        found = [
            *titled,
            *(each for each in found if each not in titled and _MORE_TEXT.fullmatch(keys[each])),
        ]
    if len(found) != 1:
        raise sheet.unclear("the text", f"{option('column')}; two columns give pairs of texts")
    return found


def _is_text(sheet: Sheet, column: int) -> bool:
    """False for numbers and dates, and for a few words that repeat, as the names of classes do."""
    cells = sheet.cells(column)
    if all(is_number(cell) or not any(map(str.isalpha, cell)) for cell in cells):
        return False
    are_words = all(re.fullmatch(r"[\w-]+", cell, re.ASCII) for cell in cells)
    return not (are_words and 2 * len(set(cells)) <= len(cells))
