"""`BatchStream`, a cursor that reads a `Dataset` in batches."""

import os
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import islice
from numbers import Integral
from typing import Any

from numpy.typing import NDArray

from calib.data.batching import decoded, stacked
from calib.data.dataset import Dataset
from calib.data.feeder import Decoded, Feeder
from calib.data.labels import GivenLabels
from calib.data.preprocess import PreprocessLike, as_preprocess
from calib.data.sample import Label, Sample, Source
from calib.data.sheet import Columns
from calib.data.sources import Data, open_source
from calib.errors import CalibError, option, warn
from calib.files import PathLike
from calib.graph.inputs import Feeds, InputSpec

Arrays = NDArray[Any] | Feeds


class BatchStream:
    """Batches of preprocessed samples: iterate over it, or drive it with `reset`, `next` and `skip`.

    Args:
        data: A folder, a list file, a glob, an image, a Netpbm stream (`-` for standard input), an `.npy` or
            `.npz` file, or several of those; an Ultralytics `data.yaml`; text files; an array or a dict of
            arrays; or an iterable of those or of `(x, y)` batches, such as a DataLoader.
        batch_size: The number of samples per batch. The default is 1, or the model's fixed batch size.
        max_batches: The most batches to read.
        preprocess: For images: a preset's name, a config file, a `Preprocess` or a function. The default
            is what the model states, as an Ultralytics export does, and a dict changes some of that.
        datadir: Further folders in which to look for the data and for the files that a list names.
        samples: How many samples to pick, evenly spread. `first_batch` and `max_batches` apply to those.
        first_batch: The index of the batch to start at.
        shard: Which share of the selected samples to take, as (index, count).
        labels: A label file, or one label per sample.
        skip_bad: Whether to skip a sample that cannot be read or that the model fails on.
        tokenizer: A Hugging Face model's folder, or its `tokenizer.json`. With it, `data` is read as text.
        column: The column of a CSV file that holds the file names or the text, by its title or its number
            from 1. Two columns give pairs of texts.
        label_column: The column that holds the labels, in the data or in `labels`.

    Example:
        stream = calib.BatchStream("images/", batch_size=50, max_batches=10, preprocess="imagenet")
    """

    # The sample that `dims` had to decode ahead of its batch.
    _held: Decoded | None

    def __init__(
        self,
        data: Data,
        batch_size: int | None = None,
        max_batches: int | None = None,
        *,
        preprocess: PreprocessLike | None = None,
        datadir: PathLike | Sequence[PathLike] = (),
        samples: int | None = None,
        first_batch: int = 0,
        shard: tuple[int, int] = (0, 1),
        labels: PathLike | Sequence[Label] | None = None,
        skip_bad: bool = False,
        tokenizer: PathLike | None = None,
        column: str | int | Sequence[str | int] = (),
        label_column: str | int | None = None,
    ) -> None:
        _check_counts(1, batch_size=batch_size, max_batches=max_batches, samples=samples)
        if batch_size is None and (max_batches or first_batch):
            raise CalibError(
                f"{option('max_batches')} and {option('first_batch')} count batches, "
                f"so they need {option('batch_size')}."
            )
        if not 0 <= shard[0] < shard[1]:
            raise CalibError(f"There is no shard {shard[0]}/{shard[1]}. Shards count from 0/N to N-1/N.")
        datadirs = [datadir] if isinstance(datadir, str | os.PathLike) else datadir
        columns = Columns.of(column, label_column)
        source = open_source(data, datadirs, skip_bad, tokenizer, columns)
        feeder = _feeder_for(source, preprocess)
        given = None if labels is None else GivenLabels(labels, columns)
        if given:
            given.check_count(source.possible_counts)
        self._start(
            Dataset(
                source,
                feeder,
                labels=given,
                columns=columns,
                skip_bad=skip_bad,
                limit=samples,
                stated_batch_size=batch_size,
                first_batch=first_batch,
                max_batches=max_batches,
                shard=shard,
            )
        )

    @classmethod
    def over(cls, data: Dataset) -> "BatchStream":
        """A stream at the start of `data`."""
        stream = cls.__new__(cls)
        stream._start(data)
        return stream

    @property
    def data(self) -> Dataset:
        """The samples from `first_batch` on, wherever the stream is now."""
        return replace(self._data, first_batch=self.first_batch, max_batches=self.max_batches)

    @property
    def batch_size(self) -> int:
        return self._data.batch_size

    @property
    def batch(self) -> Arrays:
        """The batch that `next` read last: an array, or a dict of arrays where there are several inputs."""
        if self._batch is None:
            raise CalibError("The stream has no batch yet. Call next() first.")
        return next(iter(self._batch.values())) if len(self._batch) == 1 else self._batch

    @property
    def labels(self) -> list[Label]:
        """The labels of `batch`, with None for a sample that has none."""
        self._data.check_label_column()
        return self._batch_labels

    @property
    def dims(self) -> tuple[int, ...]:
        """The shape of a full batch, for the first input."""
        feeds = self._batch
        if feeds is None and (entry := next(self._decoded(), None)):
            self._held, feeds = entry, entry.feeds
        if feeds is None:
            raise CalibError(f"{self._data.source.name} has no samples left to take dims from. Call reset().")
        return (self.batch_size, *next(iter(feeds.values())).shape[1:])

    def reset(self, first_batch: int = 0) -> None:
        """Restart the stream at the batch with the index `first_batch`."""
        _check_counts(0, first_batch=first_batch)
        self.first_batch, self.batches_read = first_batch, 0
        self._batch_labels: list[Label] = []
        self.skipped = list(self._data.source.skipped)
        self._source_skips = len(self.skipped)
        self._batch: Feeds | None = None
        self._held = None
        self._cursor: Iterator[Sample] | None = None

    def next(self) -> bool:
        """Read the next batch into `batch`; the last may be short. Returns False at the end."""
        if self.max_batches is not None and self.batches_read >= self.max_batches:
            return False
        rows = list(islice(self._decoded(), self.batch_size))
        # A pipe or a dataset's split finds its bad samples only once it is read.
        self.skipped += self._data.source.skipped[self._source_skips :]
        self._source_skips = len(self._data.source.skipped)
        if not rows:
            return False
        self._batch = stacked(rows).feeds
        self._batch_labels = [row.sample.label for row in rows]
        self.batches_read += 1
        return True

    def skip(self, batches: int) -> None:
        """Skip a number of `batches` without decoding them. They do not count toward `max_batches`."""
        _check_counts(0, batches=batches)
        if self.batches_read == 0:
            self.first_batch += batches
        if self._cursor is not None and batches:
            for _ in islice(self._cursor, batches * self.batch_size - (self._held is not None)):
                pass
            self._held = None

    def __iter__(self) -> Iterator[Arrays]:
        if self.batches_read:
            self.reset(self.first_batch)
        while self.next():
            yield self.batch

    def __repr__(self) -> str:
        return f"<BatchStream of {self._data.source.name}, in batches of {self.batch_size}>"

    def for_inputs(self, inputs: Sequence[InputSpec]) -> "BatchStream":
        """A new stream, whose batches have the size, layout and type that `inputs` call for."""
        return BatchStream.over(self.data.for_inputs(inputs))

    def _start(self, data: Dataset) -> None:
        self._data, self.max_batches = data, data.max_batches
        self.reset(data.first_batch)

    def _decoded(self) -> Iterator[Decoded]:
        if self._held is not None:
            held, self._held = self._held, None
            yield held
        if self._cursor is None:
            self._data.check_label_count()
            if self._data.source.has_images:
                self._data.feeder.check()
            # `next` counts the batches, so that skipped ones do not. Shards must divide one and the same window.
            data = self.data if self._data.shard[1] > 1 else replace(self.data, max_batches=None)
            self._cursor = data.samples(one_shape=self.batch_size > 1)
        yield from decoded(self._cursor, self._data.feeder, self._skip if self._data.skip_bad else None)

    def _skip(self, error: CalibError) -> None:
        self.skipped.append(str(error))
        warn(f"Skipped a sample: {error}")


DataLike = BatchStream | Dataset | Data


def as_stream(data: DataLike) -> BatchStream:
    if isinstance(data, Dataset):
        return BatchStream.over(data)
    return data if isinstance(data, BatchStream) else BatchStream(data)


def _feeder_for(source: Source, preprocess: PreprocessLike | None) -> Feeder:
    if preprocess is not None and not source.has_images:
        warn(f"{source.name}: arrays are fed as they are, so the preprocessing is not applied.")
        return Feeder(None)
    return Feeder(None if preprocess is None else as_preprocess(preprocess))


def _check_counts(least: int, **counts: int | None) -> None:
    for name, count in counts.items():
        if count is not None and not (isinstance(count, Integral) and count >= least):
            raise CalibError(f"{name} is {count!r}. Give a whole number, {least} or more.")
