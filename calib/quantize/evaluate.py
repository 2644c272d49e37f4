"""FP32 against simulated INT8, on the user's data."""

import copy
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import onnx

from calib.data.batch_stream import BatchStream
from calib.data.model_and_data import model_and_stream
from calib.data.sources import Data
from calib.errors import CalibError, notify
from calib.graph.load import ModelLike, load_model
from calib.graph.model import Model
from calib.graph.plugins import Plugins
from calib.judge.layouts.decoded import Decode
from calib.judge.rules import DEFAULT_CONFIDENCE, Labels, Metric, Rules, labelled
from calib.judge.scores import notebook_summary
from calib.quantize.qdq_model import QdqModel
from calib.quantize.side_by_side import Outcome, side_by_side
from calib.quantize.simulation import SIMULATIONS, Quantized
from calib.runtime.blas import within_threads
from calib.runtime.choice import choose_device
from calib.runtime.resources import quick_collections
from calib.runtime.workload import Workload
from calib.table.table import Table, origin_of
from calib.text import counted, some

if TYPE_CHECKING:
    import pandas as pd


@dataclass(frozen=True, eq=False)
class Evaluation:
    """The figures of one or more quantized models. The attributes are those of the first."""

    _outcomes: Sequence[Outcome] = field(repr=False)

    @property
    def _results(self) -> list[dict[str, Any]]:
        return [each.figures for each in self._outcomes]

    @property
    def sqnr_db(self) -> float:
        """The outputs' signal-to-quantization-noise ratio, in dB."""
        return float(self._results[0]["sqnr_db"])

    @property
    def agreement(self) -> float | None:
        """The share that INT8 keeps: of top-1 answers, of detections, or of embeddings' nearest neighbours."""
        return self._results[0]["agreement"]

    @property
    def drop(self) -> float | None:
        """FP32's score less INT8's: the metric's if there is one, else top-1 or mAP. None without labels."""
        return self._results[0].get("drop")

    def to_dict(self) -> dict[str, Any]:
        """Returns what `calib eval --format json` prints: the first model's figures, and all under "results"."""
        return copy.deepcopy({**self._results[0], "results": self._results})

    def to_frame(self) -> "pd.DataFrame":
        """Returns one row for each quantized model."""
        import pandas as pd

        frame = pd.DataFrame(self._results).set_index("name")
        return frame.drop(columns=["outputs", "per_class", "per_size"], errors="ignore")

    def __repr__(self) -> str:
        figures = ", ".join(f"{each['name']} {each['sqnr_db']:.1f} dB" for each in self._results)
        return f"<Evaluation on {counted(self._results[0]['samples'], 'sample')}: {figures}>"

    def _repr_html_(self) -> str:
        return notebook_summary(self._results)


@within_threads
@quick_collections()
def evaluate(
    model: ModelLike,
    quantized: Quantized | Sequence[Quantized] | Mapping[str, Quantized],
    data: BatchStream | Data,
    *,
    labels: Labels | None = None,
    simulate: str = "cache",
    float_model: ModelLike | None = None,
    task: str = "auto",
    confidence: float = DEFAULT_CONFIDENCE,
    metric: Metric | None = None,
    decode: Decode | None = None,
    p: float = 3.0,
    plugins: Plugins = (),
    device: str = "auto",
    threads: int | None = None,
    memory: int | None = None,
) -> Evaluation:
    """Run the float model and each quantized one, a table or a Q/DQ model, over `data` once.

    Args:
        model: The float model.
        quantized: A table or a Q/DQ model, or the path of one or of a built engine; or a list or dict of those.
        data: The validation samples, which should differ from the calibration samples.
        labels: Classes, as for `BatchStream`; or for a detector, a folder of YOLO labels or a COCO JSON file.
        simulate: Whether a table is used as TensorRT 10 would use it (`cache`), or as `export` would (`qdq`).
        float_model: The model that the first table is for, if that has other weights than `model`.
        task: `auto`, `classify`, `detect`, `ssd`, `yolo`, `embed` or `none`.
        confidence: The score from which a detection counts.
        metric: `metric(outputs, sample)` scores one sample, higher being better.
        decode: `decode(outputs, (height, width))` reads one sample of a detector whose layout calib does not know.
        p: The power of the Minkowski distance.
        plugins: NumPy references for the model's plugin nodes.
        device: `cpu`, `cuda`, or `auto` for whichever should finish sooner.
        threads: How many samples run at once.
        memory: The bytes that samples and activations may take.

    Returns:
        An `Evaluation`, with the first model's `sqnr_db`, `agreement` and `drop`. Its `to_frame()` and `to_dict()`
        have every figure of every model.

    Example:
        images = calib.BatchStream("validation/", preprocess="imagenet")
        calib.evaluate("model.onnx", ["entropy.cache", "model.int8.onnx"], images).to_frame()
    """
    if simulate not in SIMULATIONS:
        raise CalibError(f"A table cannot be simulated as '{simulate}'. Choose cache or qdq.")
    rules = Rules(task=task, confidence=confidence, metric=metric, decode=decode, p=p)
    loaded, stream = model_and_stream(model, data, plugins)
    stream, rules = labelled(loaded, stream.validation(), labels, rules)
    named = _named(quantized)
    chosen = choose_device(device, threads, memory, Workload(loaded, stream, passes=1 + len(named)))
    other = None if float_model is None else load_model(float_model, plugins)
    if other and _inputs_and_outputs(other) != _inputs_and_outputs(loaded):
        raise CalibError(
            f"The inputs or outputs of {other.name} differ from those of {loaded.name}. "
            "Give the model that `run --float-model` made from a Q/DQ model of that one."
        )
    outcomes = side_by_side(loaded, named, stream, rules, chosen, simulate=simulate, first_is_for=other)
    for each in outcomes:
        if floats := list(each.float_layers):
            notify(
                f"In {each.figures['name']}, {counted(len(floats), 'layer')} ran in float: {some(floats, 3)}."
            )
    if (task, outcomes[0].figures["task"], metric) == ("auto", "none", None):
        notify(
            "Only the outputs' noise is measured, which can look small while every detection is lost. "
            "For a detector of an unknown layout pass --decode; otherwise --metric, or --task none."
        )
    return Evaluation(outcomes)


def _inputs_and_outputs(model: Model) -> tuple[set[str], set[str]]:
    return {spec.name for spec in model.inputs}, set(model.outputs)


def _named(given: Quantized | Sequence[Quantized] | Mapping[str, Quantized]) -> list[tuple[str, Quantized]]:
    if isinstance(given, Mapping) and not isinstance(given, Table):
        named = list(given.items())
    else:
        each = list(given) if isinstance(given, Sequence) and not isinstance(given, str) else [given]
        named = [(_name_of(item, number), item) for number, item in enumerate(each, start=1)]
    if not named or not all(
        isinstance(item, Table | QdqModel | onnx.ModelProto | str | os.PathLike) for _, item in named
    ):
        raise CalibError(
            "There is nothing to evaluate. Give a Table, a Q/DQ model, a path, or a list or dict of those."
        )
    return named


def _name_of(given: Quantized, number: int) -> str:
    if isinstance(given, Table):
        return origin_of(given).source or f"table {number}"
    return str(given) if isinstance(given, str | os.PathLike) else f"model {number}"
