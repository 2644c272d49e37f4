"""`evaluate`: tables, Q/DQ models and engines against the float model, on the user's data."""

import os
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace

import onnx

from calib.data.batch_stream import DataLike
from calib.data.dataset import Dataset
from calib.data.model_and_data import model_and_dataset
from calib.errors import CalibError, notify, option, warn
from calib.graph.load import ModelLike, load_model
from calib.graph.model import Model
from calib.graph.plugins import Plugins
from calib.judge.detection.layout import Decode
from calib.judge.evaluation import Evaluation
from calib.judge.gates import Gates
from calib.judge.judge import GOOD, GRADES
from calib.judge.rules import DEFAULT_CONFIDENCE, Labels, Metric, Rules, labelled
from calib.quantize.qdq_model import QdqModel
from calib.quantize.result import Outcome, Result
from calib.quantize.scorer import Scorer
from calib.quantize.sensitivity import sensitivity as rank_layers
from calib.quantize.simulation import SIMULATIONS, Quantized, simulation
from calib.runtime.choice import Workload, choose_device
from calib.runtime.device import Runner
from calib.runtime.engine import EngineRunner, is_engine, open_engine
from calib.runtime.resources import quick_collections, within_threads
from calib.table.table import Table, origin_of
from calib.text import counted, some


@within_threads
@quick_collections()
def evaluate(
    model: ModelLike,
    quantized: Quantized | Sequence[Quantized] | Mapping[str, Quantized],
    data: DataLike,
    *,
    labels: Labels | None = None,
    simulate: str = "cache",
    float_model: ModelLike | None = None,
    task: str = "auto",
    confidence: float = DEFAULT_CONFIDENCE,
    metric: Metric | None = None,
    decode: Decode | None = None,
    p: float = 3.0,
    max_drop: float | None = None,
    min_agreement: float | None = None,
    min_cosine: float | None = None,
    min_sqnr: float | None = None,
    sensitivity: bool = False,
    plugins: Plugins = (),
    device: str = "auto",
    threads: int | None = None,
    memory: int | None = None,
) -> Result:
    """Run the float model and each quantized one, a table or a Q/DQ model, over `data` once.

    Args:
        model: The float model.
        quantized: A table or a Q/DQ model, or the path of one or of a built engine; or a list or dict of those.
        data: The validation samples, which should differ from the calibration samples.
        labels: Classes, as for `BatchStream`; a folder of YOLO labels or a COCO JSON file; or a folder of masks.
        simulate: Whether a table is used as TensorRT 10 would use it (`cache`), or as `export` would (`qdq`).
        float_model: The model that the first table is for, if that has other weights than `model`.
        task: `auto`, `classify`, `detect`, `ssd`, `yolo`, `embed` or `none`.
        confidence: The score from which a detection counts.
        metric: `metric(outputs, sample)` scores one sample, higher being better.
        decode: `decode(outputs, (height, width))` reads one sample of a detector whose layout calib does not know.
        p: The power of the Minkowski distance.
        max_drop, min_agreement, min_cosine, min_sqnr: Gates. If a model misses one, the result has not `passed`.
        sensitivity: Whether to rank the first model's layers too, by the error that each one causes.
        plugins: NumPy references for the model's plugin nodes.
        device: `cpu`, `cuda`, or `auto` for whichever should finish sooner.
        threads: How many samples run at once.
        memory: The bytes that samples and activations may take.

    Returns:
        A `Result`, with a `verdict`, and the first model's `sqnr_db`, `agreement` and `drop`. Its `to_frame()` and
        `to_dict()` have every figure of every model.

    Example:
        images = calib.BatchStream("validation/", preprocess="imagenet")
        calib.evaluate("model.onnx", ["entropy.cache", "model.int8.onnx"], images).to_frame()
    """
    if simulate not in SIMULATIONS:
        raise CalibError(f"A table cannot be simulated as '{simulate}'. Choose cache or qdq.")
    rules = Rules(task=task, confidence=confidence, metric=metric, decode=decode, p=p)
    gates = Gates(max_drop=max_drop, min_agreement=min_agreement, min_cosine=min_cosine, min_sqnr=min_sqnr)
    gates.check_limits(has_metric=metric is not None)
    loaded, dataset = model_and_dataset(model, data, plugins)
    dataset, rules = labelled(loaded, dataset.validation(), labels, rules)
    named = _named(quantized)
    if sensitivity:
        _check_sensitivity(named[0][1], dataset, has_float_model=float_model is not None)
    chosen = choose_device(device, threads, memory, Workload(loaded, dataset, passes=1 + len(named)))
    bases = [loaded if float_model is None else _stand_in(load_model(float_model, plugins), loaded)]
    scorer = Scorer(chosen, loaded, dataset, rules)
    scorer.check(gates, needs_labels=True)
    with ExitStack() as engines:
        opened = [
            _opened(name, given, base, simulate, scorer, engines)
            for (name, given), base in zip(named, bases + [loaded] * len(named), strict=False)
        ]
        evaluations = scorer.evaluate([candidate for _, candidate in opened], detailed=True)
        gates.check(evaluations[0], needs_labels=True)
        outcomes = [
            replace(
                outcome,
                evaluation=evaluation,
                latency_ms=candidate.latency_ms() if isinstance(candidate, EngineRunner) else None,
            ).judged(gates)
            for (outcome, candidate), evaluation in zip(opened, evaluations, strict=True)
        ]
    if sensitivity:
        ranked = rank_layers(
            loaded, named[0][1], dataset, simulate=simulate, task=task, decode=decode, device=chosen
        )
        outcomes[0] = replace(outcomes[0], sensitivity=ranked.to_frame().to_dict("records"))
    for each in outcomes:
        if floats := [layer.name for layer in each.float_layers if each.precision != "fp16"]:
            notify(f"In {each.name}, {counted(len(floats), 'layer')} ran in float: {some(floats, 3)}.")
    tell_of(evaluations[0])
    return Result(
        model_name=loaded.name,
        outcomes=_raced(outcomes),
        best=min(range(len(outcomes)), key=lambda index: _rank(outcomes[index])),
        gates=gates,
        passed=not any(each.missed for each in outcomes),
        skipped=dataset.skipped,
    )


def tell_of(evaluation: Evaluation) -> None:
    """Say what the judges guessed, and whether they set the labels aside."""
    for note in evaluation.notes:
        notify(note)
    if evaluation.unfit_labels:
        warn(f"The labels are not used. {evaluation.unfit_labels}")


def _opened(
    name: str, given: Quantized, model: Model, mode: str, scorer: Scorer, engines: ExitStack
) -> tuple[Outcome, Model | Runner]:
    if isinstance(given, str | os.PathLike) and is_engine(given):
        runner = engines.enter_context(open_engine(given, model, scorer.panel.outputs))
        return Outcome(name, "engine", precision="unknown"), runner
    made = simulation(model, given, mode, name, scorer.example)
    return Outcome(
        name, made.mode, made.precision, layers=made.layers, speed=made.speed, tensorrt=made.tensorrt
    ), made.model


def _raced(outcomes: list[Outcome]) -> list[Outcome]:
    """Each engine's speed is told against that of the slowest."""
    slowest = max(outcomes, key=lambda each: each.latency_ms or 0)
    return [
        replace(
            each,
            speed=f"It takes {each.latency_ms:.2f} ms, and {slowest.name} {slowest.latency_ms:.2f} ms: "
            f"{slowest.latency_ms / each.latency_ms:.2f} times as fast.",
        )
        if each.latency_ms and slowest.latency_ms and each is not slowest
        else each
        for each in outcomes
    ]


def _rank(outcome: Outcome) -> tuple[float, ...]:
    """The most accurate comes first."""
    assert outcome.verdict and outcome.evaluation  # noqa: PT018
    found = outcome.evaluation
    # A drop that may be chance ranks nothing.
    is_real = any(each.accuracy and each.accuracy.check.grade != GOOD for each in found.judgements)
    return GRADES.index(outcome.verdict.grade), (found.drop or 0) * is_real, found.loss


def _check_sensitivity(first: Quantized, dataset: Dataset, *, has_float_model: bool) -> None:
    if dataset.count is None:
        raise CalibError(
            f"{option('sensitivity')} reads the data twice, so it cannot use a pipe. Save it to a file."
        )
    if is_engine(first):
        raise CalibError(
            f"{first} is an engine, whose layers cannot be run alone. Give its table or Q/DQ model."
        )
    if has_float_model:
        raise CalibError(
            f"{option('sensitivity')} cannot be used with {option('float_model')}. Leave one out."
        )


def _stand_in(other: Model, model: Model) -> Model:
    if _inputs_and_outputs(other) != _inputs_and_outputs(model):
        raise CalibError(
            f"The inputs or outputs of {other.name} differ from those of {model.name}. "
            f"Give the model that calibrating with {option('float_model')} made from a Q/DQ model of that one."
        )
    return other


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
