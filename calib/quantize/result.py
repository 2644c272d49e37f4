"""`Result`: what `evaluate`, `tune` and `calibrate` found. The terminal, JSON, pages and notebooks all show this."""

import copy
import math
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from calib.errors import CalibError, option
from calib.findings import Findings
from calib.judge.evaluation import Evaluation, Verdict
from calib.judge.gates import Gates
from calib.judge.judge import FAIR, GOOD, POOR
from calib.text import counted, notebook_html, printable

if TYPE_CHECKING:
    import pandas as pd

    from calib.quantize.qdq_model import QdqModel
    from calib.stats.statistics import Statistics
    from calib.table.table import Table

Kind = Literal["cache", "qdq", "engine"]
QUANTIZED = ("int8", "fp8")
PRECISIONS = (*QUANTIZED, "fp16", "fp32")


@dataclass(frozen=True)
class LayerRow:
    """`reason` says why a layer is not quantized, and `macs_share` is its share of the multiply-adds, if known."""

    name: str
    precision: str
    reason: str | None = None
    macs_share: float | None = None


@dataclass(frozen=True)
class StepRow:
    """A step that a search tried. A `loss` of up to 1 is good."""

    name: str
    sqnr_db: float
    loss: float
    kept: bool
    agreement: float | None = None
    drop: float | None = None
    samples: int | None = None

    def to_dict(self) -> dict[str, Any]:
        return {"step": self.name} | {key: value for key, value in vars(self).items() if key != "name"}


@dataclass(frozen=True, eq=False)
class Outcome:
    """One table, Q/DQ model or engine. With no `evaluation` it was not measured, and with no `path` not written.

    `tensorrt` and `speed` are sentences, and `sensitivity` has the rows of `Sensitivity.to_frame()`.
    """

    name: str
    kind: Kind
    precision: str = "int8"
    evaluation: Evaluation | None = None
    verdict: Verdict | None = None
    missed: Sequence[str] = ()
    layers: Sequence[LayerRow] = ()
    tensorrt: str | None = None
    speed: str | None = None
    latency_ms: float | None = None
    path: Path | None = None
    sensitivity: Sequence[Mapping[str, Any]] = ()

    def judged(self, gates: Gates, remedy: str | None = None) -> "Outcome":
        """With the verdict and the missed gates that follow from the evaluation."""
        if self.evaluation is None:
            return self
        if self.quantizes_nothing:
            if gates:
                raise CalibError(
                    f"{self.name} quantizes no layer, so a gate has nothing to measure. Check it with calib lint."
                )
            evidence = "These figures say nothing about INT8."
            verdict = Verdict(POOR, f"{self.name} quantizes no layer.", evidence, "Check it with calib lint.")
            return replace(self, verdict=verdict)
        missed = [f"{self.name}: {line}" for line in gates.missed(self.evaluation)]
        verdict = self.evaluation.verdict(self.name, misses_a_gate=bool(missed))
        remedy = verdict.remedy or (self._remedy(verdict.grade) if remedy is None else remedy)
        return replace(self, verdict=replace(verdict, remedy=remedy), missed=missed)

    @property
    def quantized_layers(self) -> int:
        return sum(layer.precision in QUANTIZED for layer in self.layers)

    @property
    def quantizes_nothing(self) -> bool:
        return bool(self.layers) and self.precision != "fp16" and not self.quantized_layers

    @property
    def float_layers(self) -> list[LayerRow]:
        return [layer for layer in self.layers if layer.precision not in QUANTIZED]

    @property
    def float_macs_share(self) -> float | None:
        if not any(layer.macs_share is not None for layer in self.layers):
            return None
        return float(sum(layer.macs_share or 0 for layer in self.float_layers))

    def rows(self) -> Iterator[tuple[str, str, str]]:
        """Each figure as text: a title that no other row has, the float model's figure if any, and this one's."""
        counts = Counter(layer.precision for layer in self.layers)
        for each in PRECISIONS:
            if counts[each] or (self.layers and each == self.precision):
                yield f"Layers in {each.upper()}", "", f"{counts[each]} of {len(self.layers)}"
        if self.latency_ms is not None:
            yield "Latency", "", f"{self.latency_ms:.2f} ms"
        shown = self.evaluation.shown if self.evaluation else []
        for judgement in shown:
            prefix = (
                f"{judgement.name}: "
                if judgement.outputs and sum(bool(each.outputs) for each in shown) > 1
                else ""
            )
            for figure in judgement.figures:
                yield prefix + figure.title, figure.fp32.text if figure.fp32 else "", figure.text
        if self.verdict:
            yield "Grade", "", self.verdict.grade

    def to_dict(self) -> dict[str, Any]:
        counts = Counter(layer.precision for layer in self.layers)
        layers = {f"layers_{each}": counts[each] for each in PRECISIONS} | {
            "layers_float": len(self.float_layers)
        }
        optional = {
            "latency_ms": self.latency_ms,
            "tensorrt": self.tensorrt,
            "speed": self.speed,
            "sensitivity": [dict(row) for row in self.sensitivity] or None,
        }
        return {
            "name": self.name,
            "as": self.kind,
            "precision": self.precision,
            **(dict.fromkeys(layers) if self.kind == "engine" else layers),
            **(self.evaluation.to_dict() if self.evaluation else {}),
            "float_layers": [
                {"layer": each.name, "reason": each.reason, "macs_share": each.macs_share}
                for each in self.float_layers
            ],
            "float_macs_share": self.float_macs_share,
            **{key: value for key, value in optional.items() if value is not None},
            "missed": list(self.missed),
            "verdict": self.verdict and self.verdict.to_dict(),
        }

    def _remedy(self, grade: str) -> str:
        if grade == GOOD:
            return ""
        if self.kind == "engine":
            return "Compare it with its table or Q/DQ model, to see whether the build is at fault."
        if self.kind == "cache":
            return "Use calib run for a table that is measured and repaired, or calib tune for a Q/DQ model."
        more = f", with more layers in float ({option('max_float')}) if need be" if grade != FAIR else ""
        return f"Use calib tune to search for a more accurate model{more}."


@dataclass(frozen=True, eq=False, kw_only=True)
class Result:
    """The attributes `sqnr_db`, `agreement` and `drop` are those of the first outcome.

    `table` is for the float model, and `model` is a Q/DQ model. `passed` is false if a gate was missed.
    """

    model_name: str
    outcomes: Sequence[Outcome]
    # The index of the outcome that the verdict is about.
    best: int = 0
    gates: Gates = field(default_factory=Gates)
    passed: bool = True
    steps: Sequence[StepRow] = ()
    findings: Findings = field(default_factory=Findings)
    skipped: Sequence[str] = ()
    statistics: "Statistics | None" = None
    table: "Table | None" = None
    model: "QdqModel | None" = None
    files: Sequence[Path] = ()
    # More keys for the JSON, and more rows for a reader, such as the method and the preprocessing.
    facts: Mapping[str, Any] = field(default_factory=dict)
    rows: Sequence[tuple[str, str]] = ()

    @property
    def sqnr_db(self) -> float:
        """The signal-to-quantization-noise ratio of the worst output, in dB. NaN if nothing was measured."""
        return self._evaluation.sqnr_db if self._evaluation else math.nan

    @property
    def agreement(self) -> float | None:
        """The share that is kept: of top-1 answers, of detections, or of embeddings' nearest neighbours."""
        return self._evaluation.agreement if self._evaluation else None

    @property
    def drop(self) -> float | None:
        """What is lost of the metric if there is one, else of the labelled figure. None without labels."""
        return self._evaluation.drop if self._evaluation else None

    @property
    def verdict(self) -> Verdict | None:
        """Its `grade` is good, fair or poor. With several models it is about the most accurate."""
        return self.outcomes[self.best].verdict

    @property
    def missed(self) -> list[str]:
        return [line for each in self.outcomes for line in each.missed]

    @property
    def caption(self) -> str:
        """On what, and how, the outcomes were measured."""
        if not (evaluation := self._evaluation):
            return "Its accuracy was not measured."
        engines = sum(each.kind == "engine" for each in self.outcomes)
        how = "Quantization is simulated, not run on an engine."
        if engines:
            how = (
                "It ran on an engine." if engines == len(self.outcomes) else "All but engines are simulated."
            )
        layouts = [name for each in evaluation.judgements for key, name in each.facts if key == "layout"]
        read_as = f", with outputs read as {layouts[0]}" if layouts else ""
        return f"Evaluated on {counted(evaluation.samples, 'sample')}{read_as}. {how}"

    def figure_table(self) -> list[list[str]]:
        """The headings, then a row for each figure. The float model has a column only if it has figures of its own."""
        has_engine = any(each.kind == "engine" for each in self.outcomes)
        rows = {
            "Run as" if has_engine else "Simulated as": [
                "",
                *("fp16" if each.precision == "fp16" else each.kind for each in self.outcomes),
            ]
        }
        for column, outcome in enumerate(self.outcomes, start=1):
            for title, fp32, cell in outcome.rows():
                row = rows.setdefault(title, [fp32, *[""] * len(self.outcomes)])
                row[column] = cell
        order = sorted(
            rows, key=lambda title: (not title.startswith(("Run", "Sim", "Layers", "Lat")), title == "Grade")
        )
        table = [
            ["", "FP32", *(each.name for each in self.outcomes)],
            *([title, *rows[title]] for title in order),
        ]
        return table if any(row[0] for row in rows.values()) else [[row[0], *row[2:]] for row in table]

    def to_dict(self) -> dict[str, Any]:
        """Returns what the command prints as JSON: the first outcome's figures, and all under "results"."""
        results = [each.to_dict() for each in self.outcomes]
        overall = {"results": results, "missed": self.missed, "verdict": results[self.best]["verdict"]}
        steps = {"steps": [each.to_dict() for each in self.steps]} if self.steps else {}
        return copy.deepcopy({**results[0], **overall, "skipped": list(self.skipped), **steps, **self.facts})

    def to_frame(self) -> "pd.DataFrame":
        """Returns one row for each step of a search, or else for each quantized model."""
        import pandas as pd

        if self.steps:
            return pd.DataFrame([each.to_dict() for each in self.steps]).set_index("step")
        rows = [
            {key: value for key, value in each.to_dict().items() if not isinstance(value, list | dict)}
            | {"grade": each.verdict and each.verdict.grade}
            for each in self.outcomes
        ]
        return pd.DataFrame(rows).set_index("name")

    def __repr__(self) -> str:
        parts = [
            f"{each.name} is {each.verdict.grade}, at {each.evaluation.sqnr_db:.1f} dB"
            if each.verdict and each.evaluation
            else f"{each.name} is not measured"
            for each in self.outcomes
        ]
        return f"<Result: {'; '.join(parts)}>"

    def _repr_html_(self) -> str:
        import pandas as pd

        (_, *names), *rows = ([*map(printable, row)] for row in self.figure_table())
        frame = pd.DataFrame([row[1:] for row in rows], [row[0] for row in rows], names)
        verdicts = (
            f"{each.verdict.headline} {each.verdict.evidence}" for each in self.outcomes if each.verdict
        )
        return notebook_html(" ".join([*verdicts, *self.missed, self.caption]), frame)

    @property
    def _evaluation(self) -> Evaluation | None:
        return self.outcomes[0].evaluation
