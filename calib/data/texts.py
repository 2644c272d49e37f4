"""Text files as a source of samples, which a tokenizer turns into a model's inputs."""

import copy
import hashlib
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import cached_property, partial
from itertools import islice
from pathlib import Path

from calib.data.base import Source
from calib.data.folders import locate, name_for
from calib.data.sample import Local, Sample, failing
from calib.data.text_files import Line, read_texts
from calib.data.tokens import TokenizerFile
from calib.errors import CalibError
from calib.files import PathLike
from calib.graph.inputs import InputSpec, fixed_batch


class Texts(Source):
    def __init__(self, paths: Sequence[PathLike], datadirs: Sequence[PathLike], tokenizer: PathLike) -> None:
        super().__init__(name_for(paths))
        self._tokenizer = TokenizerFile(tokenizer)
        self.preprocessing = str(self._tokenizer)
        self._inputs: Sequence[InputSpec] = ()
        self._encoder = self._tokenizer.encoder(())
        self._paths = [locate(path, datadirs) or Path(path) for path in paths]
        self._lines: list[tuple[Path, Line]] = []
        for path in self._paths:
            lines, error = read_texts(path)
            self._lines += [(path, line) for line in lines]
            self.label_error = self.label_error or error
        if not self._lines:
            raise CalibError(f"{self.name} holds no text. Give one sentence per line.")

    @property
    def count(self) -> int:
        return len(self._lines)

    @property
    def files(self) -> Iterator[PathLike]:
        return iter([*self._paths, self._tokenizer.path])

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
                error = f"{name} is not UTF-8. Save the file as UTF-8, or pass --skip-bad."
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
                longest = max(longest, *map(len, dict(sample.load()).values()))
        return self._with(self._inputs, longest)

    def _with(self, inputs: Sequence[InputSpec], length: int | None) -> "Texts":
        texts = copy.copy(self)
        vars(texts).pop("_padded", None)
        texts._inputs, texts._encoder = inputs, self._tokenizer.encoder(inputs, length)
        return texts
