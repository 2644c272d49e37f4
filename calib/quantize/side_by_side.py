"""Runs the float model and any number of quantized ones on the same samples, once."""

import os
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from functools import partial
from itertools import chain
from typing import Any

from calib.data.batch_stream import BatchStream
from calib.data.batching import Batch, attempted, grouped
from calib.data.sample import Sample
from calib.errors import CalibError, warn
from calib.graph.inputs import Feeds
from calib.graph.model import Model
from calib.graph.patterns.head import before_head
from calib.judge.comparison import Change
from calib.judge.detailed import DetailedScorecard
from calib.judge.rules import Rules
from calib.progress import progress_bar
from calib.quantize.plan.spec import FORMATS
from calib.quantize.simulation import Quantized, simulation
from calib.runtime.dataset import batches_of, no_samples
from calib.runtime.device import Device
from calib.runtime.engine import EngineRunner, is_engine, open_engine
from calib.runtime.runner import Runner
from calib.text import some

PRECISIONS = (*FORMATS, "fp16", "fp32")


@dataclass(frozen=True)
class Outcome:
    """One model's figures, and what a report shows beside them. `float_layers` gives each one's reason."""

    figures: dict[str, Any]
    changes: Sequence[Change]
    class_names: Mapping[int, str]
    float_layers: Mapping[str, str]


@dataclass(frozen=True)
class _Variant:
    """`inner` are the tensors before the head that the runner gives beside the outputs."""

    name: str
    mode: str
    runner: Runner
    scorecard: DetailedScorecard
    layers: Mapping[str, str] = field(default_factory=dict)
    reasons: Mapping[str, str] = field(default_factory=dict)
    inner: Sequence[str] = ()

    def outcome(self) -> Outcome:
        counts = Counter(self.layers.values())
        floats = {
            layer: self.reasons.get(layer, each) for layer, each in self.layers.items() if each not in FORMATS
        }
        facts: dict[str, Any] = {f"layers_{each}": counts[each] for each in PRECISIONS}
        facts["layers_float"] = len(floats)
        if isinstance(self.runner, EngineRunner):
            facts = dict.fromkeys(facts) | {"latency_ms": self.runner.latency_ms()}
        figures = {"name": self.name, "as": self.mode, **facts, **self.scorecard.figures()}
        named = {each["class"]: each["name"] for each in figures.get("per_class", ()) if each["name"]}
        return Outcome(figures, self.scorecard.changes, {**self.scorecard.rules.class_names, **named}, floats)


def side_by_side(
    model: Model,
    named: Sequence[tuple[str, Quantized]],
    stream: BatchStream,
    rules: Rules,
    device: Device,
    *,
    simulate: str = "cache",
    samples: Sequence[Sample] | None = None,
    first_is_for: Model | None = None,
) -> list[Outcome]:
    """On `samples` of the stream, or on all. The first table may be for a model with other weights."""
    outputs = _runnable_outputs(model)
    inner = before_head(model.ir.graph) if rules.may_detect else []
    if set(inner) == set(model.outputs) or not model.blocked.isdisjoint(inner):
        inner = []

    def runner_of(quantized: Model, more: Sequence[str]) -> Runner:
        return device.runner(quantized, list(dict.fromkeys([*outputs, *more])))

    def open_variant(name: str, given: Quantized, base: Model) -> _Variant:
        scorecard = DetailedScorecard(device, rules)
        if isinstance(given, str | os.PathLike) and is_engine(given):
            return _Variant(
                name, "engine", engines.enter_context(open_engine(given, model, outputs)), scorecard
            )
        made = simulation(base, given, simulate, name)
        # Another tool may have renamed the tensors.
        known = inner if all(each in made.model.values for each in inner) else []
        return _Variant(
            name, made.mode, runner_of(made.model, known), scorecard, made.layers, made.reasons, known
        )

    with ExitStack() as engines:
        variants = [
            open_variant(*named[0], first_is_for or model),
            *(open_variant(*each, model) for each in named[1:]),
        ]
        runners = [runner_of(model, inner), *(each.runner for each in variants)]
        for batch, (fp32, *others) in _passes(device, stream, samples, model.batch or 1, runners):
            for each, int8 in zip(variants, others, strict=True):
                each.scorecard.add(batch, _only(outputs, fp32), _only(outputs, int8))
                each.scorecard.add_before_head(batch, _only(each.inner, fp32), _only(each.inner, int8))
        return [each.outcome() for each in variants]


def _passes(
    device: Device,
    stream: BatchStream,
    samples: Sequence[Sample] | None,
    size: int,
    runners: Sequence[Runner],
) -> Iterable[tuple[Batch, Sequence[Feeds]]]:
    def run_alone(whole: Batch) -> list[tuple[Batch, Sequence[Feeds]]]:
        return [
            (batch, [fp32, *(runner(batch.feeds) for runner in runners[1:])])
            for batch, fp32 in attempted(lambda each: runners[0](each.feeds), whole, stream.on_bad_sample)
        ]

    def run(groups: list[list[Batch]]) -> list[tuple[Batch, Sequence[Feeds]]]:
        batches = list(chain.from_iterable(groups))
        if len(groups) > 1:
            with suppress(CalibError):  # Running them one by one finds the sample at fault.
                results = [runner.together([batch.feeds for batch in batches]) for runner in runners]
                return list(zip(batches, zip(*results, strict=True), strict=True))
        return [result for batch in batches for result in run_alone(batch)]

    # Samples share a pass only where the model insists: a free first axis does not prove them independent.
    groups = grouped(samples or stream.samples(), size)
    batch = None
    with progress_bar("Evaluating", len(samples) if samples else stream.count) as advance:
        for batch, results in device.map_stacks(run, groups, partial(batches_of, stream, size=size)):
            yield batch, results
            advance(len(batch.samples))
    if batch is None:
        raise no_samples(stream)


def _runnable_outputs(model: Model) -> list[str]:
    """Where none is runnable, all: the runner then says which reference is missing."""
    outputs = [name for name in model.outputs if name not in model.blocked]
    if outputs and (blocked := [name for name in model.outputs if name in model.blocked]):
        warn(
            f"A plugin node keeps {some(blocked)} of {model.name} from being compared. Give a reference with --plugin."
        )
    return outputs or list(model.outputs)


def _only(names: Sequence[str], tensors: Feeds) -> Feeds:
    return {name: tensors[name] for name in names}
