"""`BatchStream`, which reads preprocessed samples in batches."""

import copy
import os
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import islice
from numbers import Integral
from typing import Any

from numpy.typing import NDArray

from calib.data.batching import Skip, decoded, stacked
from calib.data.feeder import Decoded, Feeder
from calib.data.fingerprint import describe_function
from calib.data.labels import Labels
from calib.data.preprocess import PRESET_HELP, Preprocess, PreprocessLike, as_preprocess
from calib.data.sample import Label, Sample
from calib.data.selection import Selection
from calib.data.sources import Data, open_source
from calib.data.yolo_dataset import Split, YoloDataset
from calib.errors import CalibError, warn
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
        preprocess: For images: a preset's name, a config file, a `Preprocess` or a function.
        datadir: Further folders in which to look for the data and for the files that a list names.
        samples: How many samples to pick, evenly spread. `first_batch` and `max_batches` apply to those.
        first_batch: The index of the batch to start at.
        shard: Which share of the selected samples to take, as (index, count).
        labels: A label file, or one label per sample.
        skip_bad: Whether to skip a sample that cannot be read or that the model fails on.
        tokenizer: A Hugging Face `tokenizer.json`. With it, `data` is read as text.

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
    ) -> None:
        _check_counts(1, batch_size=batch_size, max_batches=max_batches, samples=samples)
        if batch_size is None and (max_batches or first_batch):
            raise CalibError("--max-batches and --first-batch count batches, so they need --batch-size.")
        if not 0 <= shard[0] < shard[1]:
            raise CalibError(f"There is no shard {shard[0]}/{shard[1]}. Shards count from 0/N to N-1/N.")
        datadirs = [datadir] if isinstance(datadir, str | os.PathLike) else datadir
        self.source = open_source(data, datadirs, skip_bad, tokenizer)
        if self.source.has_images and preprocess is None:
            raise CalibError(
                f"The images in {self.source.name} need preprocessing, which cannot be guessed safely. "
                f"Choose --preset {PRESET_HELP}; or give --divide, --mean and --std; or --preprocess."
            )
        if preprocess is not None and not self.source.has_images:
            warn(f"{self.source.name}: arrays are fed as they are, so the preprocessing is not applied.")
            preprocess = None
        given = None if preprocess is None else as_preprocess(preprocess)
        described = describe_function(given) if callable(given) else str(given or "none")
        self.feeder, self.preprocessing = Feeder(given), self.source.preprocessing or described
        self.pass_size = 1
        self.max_batches, self.shard, self.skip_bad = max_batches, shard, skip_bad
        self.stated_batch_size, self._max_samples = batch_size, samples
        self._labels = None if labels is None else Labels(labels)
        if self._labels:
            self._labels.check_count(self.source.possible_counts)
        self.reset(first_batch)

    @property
    def batch_size(self) -> int:
        return self.stated_batch_size or self.pass_size

    @property
    def batch(self) -> Arrays:
        """The batch that `next` read last: an array, or a dict of arrays where there are several inputs."""
        if self._batch is None:
            raise CalibError("The stream has no batch yet. Call next() first.")
        return next(iter(self._batch.values())) if len(self._batch) == 1 else self._batch

    @property
    def labels(self) -> list[Label]:
        """The labels of `batch`, with None for a sample that has none."""
        self._check_label_column()
        return self._batch_labels

    @property
    def dims(self) -> tuple[int, ...]:
        """The shape of a full batch, for the first input."""
        feeds = self._batch
        if feeds is None and (entry := next(self._decoded(), None)):
            self._held, feeds = entry, entry.feeds
        if feeds is None:
            raise CalibError(f"{self.source.name} has no samples left to take dims from. Call reset().")
        return (self.batch_size, *next(iter(feeds.values())).shape[1:])

    def reset(self, first_batch: int = 0) -> None:
        """Restart the stream at the batch with the index `first_batch`."""
        _check_counts(0, first_batch=first_batch)
        self.first_batch, self.batches_read = first_batch, 0
        self._batch_labels: list[Label] = []
        self.skipped = list(self.source.skipped)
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
        self.skipped += self.source.skipped[self._source_skips :]
        self._source_skips = len(self.source.skipped)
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
        return f"<BatchStream of {self.source.name}, in batches of {self.batch_size}>"

    def for_inputs(self, inputs: Sequence[InputSpec]) -> "BatchStream":
        """A fresh stream of the same samples, at the size, layout and type that `inputs` call for."""
        for spec in inputs:
            if spec.dtype.kind not in "biuf":
                raise CalibError(
                    f"The input {spec} has a type that calib cannot feed to ONNX Runtime. Export the model in float32."
                )
        stream = copy.copy(self)
        stream.feeder = replace(self.feeder, inputs=tuple(inputs))
        if isinstance(stream.feeder.preprocess, Preprocess):
            _ = stream.feeder.image  # Raise a mismatch now, or it would look like one bad sample.
        stream.source = self.source.for_inputs(inputs)
        stream._check_label_count()
        example = next(stream.source.samples()) if stream.source.count else None
        stream.pass_size = stream.feeder.pass_size(example) or 1
        stream.reset(self.first_batch)
        return stream

    @property
    def dataset(self) -> YoloDataset | None:
        """The Ultralytics dataset, with its labels and class names, if the data is one."""
        return self.source.dataset if isinstance(self.source, Split) else None

    def validation(self) -> "BatchStream":
        """The stream to evaluate on: a dataset file's `val` split with the same options, or else this one."""
        if self.dataset is None:
            self._check_label_column()
            return self
        stream = copy.copy(self)
        stream.source = Split(self.dataset, "val", self.skip_bad)
        return stream.for_inputs(self.feeder.inputs)

    def with_labels(self, labels: PathLike | Sequence[Label]) -> "BatchStream":
        """A fresh stream of the same samples, with these labels."""
        stream = copy.copy(self)
        stream._labels = Labels(labels)
        return stream.for_inputs(self.feeder.inputs)

    def samples(self, *, one_shape: bool = False) -> Iterator[Sample]:
        """Every sample from `first_batch` on, undecoded. The stream's own position does not move."""
        return self._chosen(self.max_batches, one_shape)

    @property
    def count(self) -> int | None:
        """How many samples `samples()` yields, where that can be known ahead."""
        return self._selection(self.max_batches).count

    @property
    def selection(self) -> tuple[int | None, int, int | None]:
        """The number of samples picked (None for all), and the start and stop of the window on them."""
        most, total, window = self._max_samples, self.source.count, self._selection(self.max_batches).window
        return None if most and total and most >= total else most, window.start, window.stop

    @property
    def on_bad_sample(self) -> Skip | None:
        """The `skip` for `decoded` and `attempted`, which warns. None unless bad samples are to be skipped."""
        return self._skip if self.skip_bad else None

    def _check_label_count(self) -> None:
        if self._labels:
            self._labels.check_count([self.source.count])

    def _check_label_column(self) -> None:
        """Called only where labels are needed, since calibration needs none."""
        if self.source.label_error and not self._labels:
            raise CalibError(self.source.label_error)

    def _chosen(self, max_batches: int | None, one_shape: bool) -> Iterator[Sample]:
        source = self.source.of_one_shape() if one_shape else self.source
        for sample in self._selection(max_batches).of(source.samples()):
            yield replace(sample, label=self._labels.of(sample)) if self._labels else sample

    def _selection(self, max_batches: int | None) -> Selection:
        start = self.first_batch * self.batch_size
        window = slice(start, None if max_batches is None else start + max_batches * self.batch_size)
        return Selection(self.source.count, self._max_samples, window, self.shard, self.pass_size)

    def _decoded(self) -> Iterator[Decoded]:
        if self._held is not None:
            held, self._held = self._held, None
            yield held
        if self._cursor is None:
            self._check_label_count()
            self._cursor = self._chosen(self.max_batches if self.shard[1] > 1 else None, self.batch_size > 1)
        yield from decoded(self._cursor, self.feeder, self.on_bad_sample)

    def _skip(self, error: CalibError) -> None:
        self.skipped.append(str(error))
        warn(f"Skipped a sample: {error}")


def as_stream(data: BatchStream | Data) -> BatchStream:
    return data if isinstance(data, BatchStream) else BatchStream(data)


def _check_counts(least: int, **counts: int | None) -> None:
    for name, count in counts.items():
        if count is not None and not (isinstance(count, Integral) and count >= least):
            raise CalibError(f"{name} is {count!r}. Give a whole number, {least} or more.")
