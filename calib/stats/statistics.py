"""`Statistics`: all that one pass over the data leaves, from which any table can be made."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING

from calib.errors import CalibError, notify, option
from calib.files import PathLike
from calib.graph.outline import Tensor, excluded_lines, find_head
from calib.stats.file import Contents, Halves, read_statistics, write_statistics
from calib.stats.histogram import Histogram
from calib.stats.methods.entropy import Replay
from calib.stats.methods.method import DEFAULT_P, DEFAULT_PERCENTILE, Method, scale_for
from calib.stats.records import Provenance
from calib.stats.summaries import Summaries
from calib.table.header import DEFAULT_VERSION, ENTROPY2, make_header
from calib.table.table import Table
from calib.text import counted, notebook_html

if TYPE_CHECKING:
    import pandas as pd


@dataclass(frozen=True, eq=False, repr=False)
class Statistics:
    """A histogram of every float tensor. Get one from `collect`, `merge` or `Statistics.read`.

    Statistics from a version 1 file know no `fused` tensors, and have no `summaries` or `extremes`.

    Example:
        statistics = calib.collect("model.onnx", "samples.npy")
        statistics.write("model.stats.npz")
        calib.Statistics.read("model.stats.npz").table("percentile", percentile=99.9).write("model.cache")
    """

    tensors: tuple[Tensor, ...]
    halves: Halves
    provenance: Provenance
    replays: Mapping[str, Replay] = field(default_factory=dict)
    summaries: Summaries | None = None

    @classmethod
    def read(cls, path: PathLike) -> "Statistics":
        """Returns the statistics in the file at `path`, which `write` or `calib run --stats` made."""
        return cls(*read_statistics(path))

    def write(self, path: PathLike) -> None:
        """Save the statistics at `path`. An existing file is replaced only once the new one is complete."""
        write_statistics(path, Contents(*(getattr(self, name) for name in Contents._fields)))

    @property
    def samples(self) -> int:
        return self.provenance.samples

    @cached_property
    def histograms(self) -> dict[str, Histogram]:
        """Of all the samples, in graph order."""
        first, second = self.halves
        return {tensor.name: first[tensor.name] + second[tensor.name] for tensor in self.tensors}

    @cached_property
    def head(self) -> tuple[str, ...]:
        """The tensors that decode a detector's output."""
        return tuple(find_head(self.tensors))

    @cached_property
    def fused(self) -> frozenset[str]:
        """The tensors inside TensorRT's fused kernels, whose scales it never applies."""
        return frozenset(tensor.name for tensor in self.tensors if tensor.is_fused)

    @cached_property
    def extremes(self) -> dict[str, int]:
        """For each tensor, the position in the data of a sample at which it reached its largest magnitude.

        It is empty after merging different data sets, where a position no longer tells the sample.
        """
        if self.summaries is None or len({part.identity for part in self.provenance.parts}) > 1:
            return {}
        return self.summaries.extremes(self.tensors, self.histograms)

    def table(
        self,
        method: str = "entropy",
        *,
        percentile: float = DEFAULT_PERCENTILE,
        p: float = DEFAULT_P,
        exclude: str | Iterable[str] = (),
        quantize_head: bool = False,
        algorithm: str = ENTROPY2,
        trt_version: str = DEFAULT_VERSION,
    ) -> Table:
        """A table by `entropy`, `minmax`, `percentile`, `mse` or `minkowski`. No inference runs.

        Args:
            method: How each tensor's range is chosen.
            percentile: The percentage of magnitudes that the `percentile` method keeps within the range.
            p: The power to which the `minkowski` method raises each error.
            exclude: Names of tensors or nodes, operators and wildcards. These lose their lines, and so stay in float.
            quantize_head: Whether a detector's output head gets lines. With `match_tensorrt` it always does.
            algorithm, trt_version: The calibrator and the TensorRT release that the table's header names.

        Returns:
            A `Table`, which `write` saves as a TensorRT calibration cache.
        """
        header = make_header(trt_version, algorithm)
        excluded = excluded_lines(exclude, self.tensors)
        if len(excluded) == len(self.tensors):
            raise CalibError(
                f"{option('exclude')} matches every tensor, which would leave the table empty. Narrow it."
            )
        rule = Method(method, percentile, p)
        if not (quantize_head or self.replays) and (
            head := [each for each in self.head if each not in excluded]
        ):
            notify(
                f"The head stays in float: the {counted(len(head), 'tensor')} that decode this detector's output get "
                "no scales, because INT8 would round its scores to zero. "
                f"To quantize them too, pass {option('quantize_head')}.",
                expected=True,
            )
            excluded.update(head)
        thresholds = self.thresholds(rule, (each.name for each in self.tensors if each.name not in excluded))
        return Table({name: scale_for(each) for name, each in thresholds.items()}, header)

    def thresholds(self, method: Method, names: Iterable[str] | None = None) -> dict[str, float]:
        """The range of each of `names`, or else of every tensor in graph order. Each costs about a millisecond."""
        sources: dict[str, str] = {}
        for tensor in self.tensors:
            sources[tensor.name] = sources[tensor.scale_from] if tensor.scale_from else tensor.name
        wanted = sources if names is None else {name: sources[name] for name in names}
        replays = self.replays if method.name == "entropy" else {}
        found = {
            name: replays[name].threshold()
            for name in set(wanted.values()) & replays.keys()
            if replays[name].span
        }
        own = list(set(wanted.values()) - found.keys())
        found.update(zip(own, method.thresholds(self.histograms[name] for name in own), strict=True))
        return {name: found[source] for name, source in wanted.items()}

    def to_frame(self) -> "pd.DataFrame":
        """Returns a row for each tensor: its operator, extremes, values, share of zeros and non-finite count."""
        import pandas as pd

        rows = [
            {
                "name": tensor.name,
                "op": tensor.op,
                "minimum": each.minimum if each.total else None,
                "maximum": each.maximum if each.total else None,
                "values": each.total,
                "zero_share": each.zeros / max(each.total, 1),
                "non_finite": each.non_finite,
            }
            for tensor, each in zip(self.tensors, self.histograms.values(), strict=True)
        ]
        return pd.DataFrame(rows).set_index("name")

    def __repr__(self) -> str:
        return f"<{self._title()}>"

    def _repr_html_(self) -> str:
        return notebook_html(self._title(), self.to_frame())

    def _title(self) -> str:
        tensors, samples = counted(len(self.tensors), "tensor"), counted(self.samples, "sample")
        return f"Statistics of {self.provenance.model}: {tensors} over {samples}"


def as_statistics(source: Statistics | PathLike) -> Statistics:
    return source if isinstance(source, Statistics) else Statistics.read(source)
