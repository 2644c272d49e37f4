"""A finished calibration, and what both the terminal and the run report say about it."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING

from calib.audit.advice import Advice, advise
from calib.audit.commands import Commands, Remedy
from calib.audit.formatting import decibels
from calib.audit.summary import header_in_words
from calib.stats.methods.method import Method
from calib.stats.settling import Settling, settling
from calib.stats.statistics import Statistics
from calib.table.table import Table
from calib.text import counted, some

if TYPE_CHECKING:
    from calib.quantize.measured_table import Measured


@dataclass(frozen=True)
class Calibration:
    """`measured` is the result of --method auto. It has no scores if Q/DQ scales then replaced its ranges."""

    statistics: Statistics
    table: Table
    method: Method
    commands: Commands
    measured: "Measured | None" = None

    @cached_property
    def advice(self) -> list[Advice]:
        score = self.measured.scores.get("auto") if self.measured else None
        figures = score.evaluation if score else None
        return advise(self.statistics, self.table, self.commands, measured=figures)

    @cached_property
    def halves(self) -> Settling | None:
        every = settling(self.statistics, self.method)
        gaps = every and {name: gap for name, gap in every.gaps.items() if name in self.table}
        return Settling(gaps) if gaps else None

    @property
    def next_step(self) -> Remedy | None:
        """What to do with a table that draws no warning and has not been measured."""
        if any(each.rule != "few-samples" for each in self.advice) or (
            self.measured and self.measured.scores
        ):
            return None
        if self.measured:
            return "Measure what the finished table loses.", self.commands.evaluate()
        doubt = "The histograms show no problem, but they cannot prove that the table is accurate."
        if self.method.name == "minmax":
            doubt = "Prefer another method, since minmax lets one outlier set each range."
        return f"{doubt} --method auto measures the model's outputs.", self.commands.recalibrate("auto")

    def facts(self) -> Iterator[tuple[str, str]]:
        """How the table was made, as pairs of a title and a text."""
        provenance = self.statistics.provenance
        yield "Model", provenance.model
        yield from self._method()
        yield "Preprocessing", provenance.preprocessing
        for name, (low, high) in provenance.input_ranges.items():
            yield "Input range", f"{low:.5g} to {high:.5g} ('{name}')"
        yield "Header", header_in_words(self.table)
        yield from (
            ("Left out", f"{some(names)}, {why}") for why, names in provenance.left_out.items() if names
        )
        if provenance.skipped:
            yield "Skipped", f"{counted(len(provenance.skipped), 'bad sample')}: {some(provenance.skipped)}"

    def _method(self) -> Iterator[tuple[str, str]]:
        method, measured = self.method, self.measured
        if measured is None:
            batch = self.statistics.provenance.replay_batch_size if method.name == "entropy" else None
            yield (
                "Method",
                f"{method}, binned as TensorRT does in batches of {batch}" if batch else str(method),
            )
        elif not measured.scores:
            yield "Method", f"auto, based on {method}, for the tensors that have no Q/DQ scale"
        else:
            yield "Method", f"auto, based on {method} with {counted(measured.moved, 'range')} adjusted"
            for name in ("auto", "entropy"):
                figures, samples = measured.scores[name].figures, counted(measured.samples, "sample")
                agreement = figures.get("agreement")
                kept = "" if agreement is None else f" and {agreement:.1%} agreement with FP32"
                yield (
                    f"With {name}",
                    f"output SQNR of {decibels(figures['sqnr_db'])}{kept}, simulated on {samples}",
                )
