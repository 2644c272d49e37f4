"""Which samples to read."""
# ruff: noqa: RUF009 (the calls make dataclass fields)

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from calib.cli.options.groups import flags_of
from calib.cli.options.preprocessing import PreprocessingOptions

if TYPE_CHECKING:
    from calib.data.batch_stream import BatchStream

DATA_HELP = (
    "The samples: folders, list files, wildcards, images, Netpbm streams (- for standard input), .npy or .npz "
    "files, an Ultralytics data.yaml, or text files with --tokenizer."
)
DataArgument = Annotated[list[str], typer.Argument(metavar="DATA...", help=DATA_HELP)]
_flag = flags_of("Data")


@dataclass(frozen=True)
class StreamOptions(PreprocessingOptions):
    datadir: list[Path] | None = _flag("Also look in this folder for the files in a list. Can be repeated.")
    tokenizer: Path | None = _flag("Read the data as text, with this tokenizer.json or model folder.")
    column: list[str] | None = _flag(
        "The CSV column with the file names or the text, by title or number. Repeat it for pairs of texts."
    )
    label_column: str | None = _flag("The CSV column with the labels, by title or number.")
    samples: int | None = _flag("Use only this many samples, spread evenly over the data.", min=1)
    batch_size: int | None = _flag("The number of samples in a batch.", min=1)
    max_batches: int | None = _flag("Stop after this many batches.", min=1)
    first_batch: int = _flag("Start at this batch, counting from 0.", 0, min=0)
    skip_bad: bool = _flag("Skip and list the samples that cannot be read or run.", False)

    def open(self, data: Sequence[str], shard: tuple[int, int] = (0, 1)) -> "BatchStream":
        from calib.data.batch_stream import BatchStream

        return BatchStream(
            list(data),
            self.batch_size,
            self.max_batches,
            preprocess=self.preprocessing(),
            datadir=self.datadir or (),
            samples=self.samples,
            first_batch=self.first_batch,
            skip_bad=self.skip_bad,
            tokenizer=self.tokenizer,
            column=self.column or (),
            label_column=self.label_column,
            shard=shard,
        )
