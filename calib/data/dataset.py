"""`Dataset`: which samples to use, with their labels and the way to make a model's inputs of them."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import islice
from typing import TYPE_CHECKING

from calib.data.batching import Skip
from calib.data.feeder import Feeder
from calib.data.labels import FolderLabels, GivenLabels
from calib.data.listing import Files
from calib.data.sample import Label, Sample, Source
from calib.data.sheet import UNNAMED, Columns
from calib.data.yolo_dataset import Split, YoloDataset
from calib.errors import CalibError, warn
from calib.files import PathLike
from calib.graph.inputs import InputSpec
from calib.usercode import describe_function

if TYPE_CHECKING:
    from calib.graph.model import Model


@dataclass(frozen=True, eq=False)
class Dataset:
    """Picks `limit` of the source's samples, evenly spread, then a window of batches, then one `shard` of it.

    Shards take turns by `pass_size`, the samples that the model runs at once, so that they run exactly the
    batches that a single run would. `labels` replace the source's own.
    """

    source: Source
    feeder: Feeder
    labels: GivenLabels | FolderLabels | None = None
    columns: Columns = UNNAMED
    skip_bad: bool = False
    limit: int | None = None
    stated_batch_size: int | None = None
    first_batch: int = 0
    max_batches: int | None = None
    shard: tuple[int, int] = (0, 1)
    pass_size: int = 1
    _unusable: list[str] = field(default_factory=list, init=False)

    @property
    def batch_size(self) -> int:
        return self.stated_batch_size or self.pass_size

    @cached_property
    def preprocessing(self) -> str:
        """In the words that statistics record. It is kept, since a function's state may change as it runs."""
        used = self.feeder.preprocess if self.source.has_images else None
        return self.source.preprocessing or (
            describe_function(used) if callable(used) else str(used or "none")
        )

    @property
    def selection(self) -> tuple[int | None, int, int | None]:
        """The number of samples picked (None for all), and the start and stop of the window on them."""
        takes_all = self.limit and self.source.count and self.limit >= self.source.count
        start = self.first_batch * self.batch_size
        stop = None if self.max_batches is None else start + self.max_batches * self.batch_size
        return None if takes_all else self.limit, start, stop

    @property
    def count(self) -> int | None:
        """How many samples `samples()` yields. None for a pipe or an iterable."""
        if (total := self.source.count) is None:
            return None
        (picked, start, stop), (shard, shards), size = self.selection, self.shard, self.pass_size
        rounds, rest = divmod(len(range(min(total, picked or total))[start:stop]), size * shards)
        return rounds * size + min(max(rest - shard * size, 0), size)

    @property
    def yolo(self) -> YoloDataset | None:
        """The Ultralytics dataset, with its labels and class names, if the data is one."""
        return self.source.dataset if isinstance(self.source, Split) else None

    @property
    def skipped(self) -> list[str]:
        """What was wrong with each sample that could not be listed, or that was passed to `on_bad_sample`."""
        return [*self.source.skipped, *self._unusable]

    @property
    def on_bad_sample(self) -> Skip | None:
        """The `skip` for `decoded` and `attempted`, which warns. None unless bad samples are to be skipped."""
        return self._skip if self.skip_bad else None

    def samples(self, *, one_shape: bool = False) -> Iterator[Sample]:
        """The samples, undecoded, each with its `index`, `position` and label."""
        source = self.source.of_one_shape() if one_shape else self.source
        (picked, start, stop), (shard, shards) = self.selection, self.shard
        numbered: Iterator[tuple[int, Sample]] = enumerate(source.samples())
        if picked and (total := source.count):
            wanted = {(2 * pick + 1) * total // (2 * picked) for pick in range(picked)}
            numbered = (entry for entry in numbered if entry[0] in wanted)
        for index, (position, found) in enumerate(islice(islice(numbered, picked), start, stop)):
            if index // self.pass_size % shards == shard:
                label = self.labels.of(found.name, position) if self.labels else found.label
                yield Sample(found.name, found.load, label, index, position, found.digest)

    def for_inputs(self, inputs: Sequence[InputSpec]) -> "Dataset":
        """The same samples, at the size, layout and type that `inputs` call for."""
        for spec in inputs:
            if spec.dtype.kind not in "biuf":
                raise CalibError(
                    f"The input {spec} has a type that calib cannot feed to ONNX Runtime. Export the model in float32."
                )
        feeder = replace(self.feeder, inputs=tuple(inputs))
        if inputs and self.source.has_images:
            feeder.check()
        source = self.source.for_inputs(inputs)
        example = next(source.samples()) if source.count else None
        fitted = replace(self, source=source, feeder=feeder, pass_size=feeder.pass_size(example) or 1)
        fitted.check_label_count()
        return fitted

    def for_model(self, model: "Model") -> "Dataset":
        """As `for_inputs`. For a classifier, a folder for each class labels samples that have no other labels."""
        fitted = self.for_inputs(model.inputs)
        if self.labels or not isinstance(self.source, Files):
            return fitted
        return replace(fitted, labels=FolderLabels.find(self.source.unlabelled_folders, model))

    def with_labels(self, labels: PathLike | Sequence[Label]) -> "Dataset":
        return replace(self, labels=GivenLabels(labels, self.columns)).for_inputs(self.feeder.inputs)

    def validation(self) -> "Dataset":
        """The data to evaluate on: a dataset file's `val` split with the same options, or else this."""
        if self.yolo is None:
            self.check_label_column()
            return self
        return replace(self, source=Split(self.yolo, "val", self.skip_bad)).for_inputs(self.feeder.inputs)

    def check_label_count(self) -> None:
        if isinstance(self.labels, GivenLabels):
            self.labels.check_count([self.source.count])

    def check_label_column(self) -> None:
        """Called only where labels are needed, since calibration needs none."""
        if self.source.label_error and not self.labels:
            raise CalibError(self.source.label_error)

    def _skip(self, error: CalibError) -> None:
        self._unusable.append(str(error))
        warn(f"Skipped a sample: {error}")
