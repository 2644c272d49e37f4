"""Explains an engine: the precision of its multiply-adds, its fused attention, and what may make it slow."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from typing import Any

from calib.audit.formatting import decimal, percent
from calib.audit.names import shortened
from calib.errors import CalibError, option, warn
from calib.files import PathLike
from calib.findings import Finding
from calib.graph.load import load_model
from calib.graph.model import Model
from calib.graph.operators import operator
from calib.graph.patterns.attention import find_attention
from calib.graph.qdq import private_qdq
from calib.graph.queries import layer_name
from calib.graph.shapes import multiply_adds
from calib.outputs import REPORT, check_outputs
from calib.quantize.plan.read_qdq import read_qdq
from calib.quantize.plan.spec import INT8
from calib.quantize.plan.speed import unfused_because
from calib.report.page import write_page
from calib.table.table import Table
from calib.table.targets import Release
from calib.text import counted, some
from calib.trt.baseline import Comparison, compare, total_ms
from calib.trt.kernels import (
    NARROWEST_FIRST,
    QUANTIZED,
    UNKNOWN,
    WEIGHTED_ROLES,
    Kernel,
    KernelIndex,
    read_kernels,
)
from calib.trt.plan import Route, fitting_table, float_layers
from calib.trt.shapes import ShapeOptions, ShapeRange, Shapes, usual_feeds

# The share of the multiply-adds, or of the time, from which a finding is a warning.
_NOTABLE = 0.1
_WORTHWHILE_SPEEDUP = 1.1
_ORIGINS = {
    Route.CACHE: "the table",
    Route.EXPORT: "a Q/DQ export of the table",
    Route.FLOAT16: "a float16 copy of the model",
    Route.DIRECT: "the model as it is",
}


@dataclass(frozen=True)
class LayerCost:
    name: str
    precision: str
    multiply_adds: int | None


@dataclass(frozen=True)
class Block:
    """An attention block. `cause` says why it is not fused, if the model shows it."""

    name: str
    precision: str
    fused: bool
    cause: str | None = None


@dataclass(frozen=True)
class Built:
    """How an engine was built here."""

    size: int
    release: Release
    route: Route


@dataclass(frozen=True)
class Explanation:
    """An engine's layers, kernels and findings. `name` is the file that it was written to or read from."""

    name: str
    kernels: Sequence[Kernel] = field(repr=False)
    layers: Sequence[LayerCost] = field(repr=False)
    attention: Sequence[Block] = field(repr=False)
    # Whether the engine was meant to be quantized, and the layers that were meant not to be.
    quantized: bool
    pinned: Collection[str] = ()
    built: Built | None = None
    comparison: Comparison | None = field(default=None, repr=False)

    @property
    def headline(self) -> str:
        if (comparison := self.comparison) is not None:
            return (
                f"The engine is {comparison.speedup:.2f} times as fast as its {comparison.baseline_precision.upper()} "
                f"baseline: their kernels take {decimal(comparison.ms)} ms and {decimal(comparison.baseline_ms)} ms."
            )
        if (built := self.built) is not None:
            return f"Wrote {self.name} ({built.size / 1e6:.1f} MB) with {built.release}, from {_ORIGINS[built.route]}."
        return f"{self.name} describes an engine of {counted(len(self.kernels), 'kernel')}."

    @property
    def shares(self) -> dict[str, float]:
        """Each precision's share of the multiply-adds that are known."""
        sums = dict.fromkeys(NARROWEST_FIRST, 0)
        for layer in self.layers:
            sums[layer.precision] += layer.multiply_adds or 0
        return {precision: count / sum(sums.values()) for precision, count in sums.items() if count}

    @property
    def fallbacks(self) -> list[LayerCost]:
        return [
            each for each in self.layers if self.quantized and each.precision not in (*QUANTIZED, UNKNOWN)
        ]

    @property
    def ms(self) -> float | None:
        """The time of one pass, if a profile was given."""
        return total_ms(self.kernels) or None

    @property
    def findings(self) -> list[Finding]:
        """The warnings first, then the notes."""
        checks = (
            _check_speed,
            _check_precisions,
            _check_attention,
            _check_others,
            _check_reformats,
            _check_opaque,
        )
        return sorted((each for check in checks for each in check(self)), key=lambda f: f.severity == "info")

    def is_pinned(self, layer: LayerCost) -> bool:
        return layer.name in self.pinned

    def with_role(self, role: str) -> list[Kernel]:
        return [kernel for kernel in self.kernels if kernel.role == role]

    def time_share(self, kernels: Sequence[Kernel]) -> float | None:
        return self.ms and total_ms(kernels) / self.ms

    def to_dict(self) -> dict[str, Any]:
        built, comparison = self.built, self.comparison
        return {
            "engine": built and self.name,
            "bytes": built and built.size,
            "builder": built and str(built.release),
            "route": built and built.route.value,
            "int8_layers": sum(layer.precision == "int8" for layer in self.layers),
            "fallbacks": [layer.name for layer in self.fallbacks],
            "layers": [asdict(layer) for layer in self.layers],
            "multiply_add_shares": self.shares,
            "attention": [asdict(block) for block in self.attention],
            "kernels": [
                {"name": each.name, "role": each.role, "precision": each.precision, "ms": each.ms}
                for each in self.kernels
            ],
            "findings": [asdict(finding) for finding in self.findings],
            "comparison": comparison
            and {
                "speedup": comparison.speedup,
                "ms": comparison.ms,
                "baseline_ms": comparison.baseline_ms,
                "baseline_precision": comparison.baseline_precision,
                "slower": [asdict(layer) for layer in comparison.slower],
                "exclude": comparison.exclude,
            },
        }

    def write_report(self, path: PathLike) -> None:
        write_page(path, "build.html", engine=self)


def explain_engine(
    layer_info: PathLike,
    profile: PathLike | None = None,
    *,
    model: PathLike | None = None,
    table: Table | PathLike | None = None,
    shapes: Shapes = (),
    baseline_layer_info: PathLike | None = None,
    baseline_profile: PathLike | None = None,
    report: PathLike | None = None,
) -> Explanation:
    """Explain an engine that was built elsewhere, and compare it with a baseline. It needs no TensorRT.

    Args:
        layer_info: The file of trtexec's --exportLayerInfo.
        profile: That of its --exportProfile, which has the times.
        model: The ONNX file that the engine was built from. With it come its `table` and its `shapes`.
        baseline_layer_info: With `baseline_profile`, the same two files of the FP16 engine.
        report: Where to write an HTML report, if anywhere.

    Example:
        calib.explain_engine("layers.json", "profile.json", model="model.onnx").findings
    """
    if (baseline_layer_info or baseline_profile) and not (
        baseline_layer_info and baseline_profile and profile
    ):
        needed = ", ".join(map(option, ("profile", "baseline_layer_info", "baseline_profile")))
        raise CalibError(
            f"A comparison needs the layers and the times of both engines. Give all of {needed}."
        )
    check_outputs(
        [(report, REPORT)], inputs=(layer_info, profile, baseline_layer_info, baseline_profile, model)
    )
    kernels = read_kernels(layer_info, profile)
    if model is None:
        explanation = _explain_alone(str(layer_info), kernels)
    else:
        loaded = load_model(model)
        ranges = ShapeOptions(usual=shapes).ranges_for(loaded) if shapes else {}
        explanation = explain(str(layer_info), kernels, loaded, ranges)
        if {layer.precision for layer in explanation.layers} == {UNKNOWN}:
            raise CalibError(
                f"No layer of {model} is in that engine. Give the model that it was built from, or none."
            )
        if table is not None:
            pinned = float_layers(loaded, fitting_table(loaded, table))
            explanation = replace(explanation, quantized=True, pinned=pinned)
    if baseline_layer_info is not None:
        baseline = read_kernels(baseline_layer_info, baseline_profile)
        if not (total_ms(kernels) > 0 and total_ms(baseline) > 0):
            raise CalibError(f"{profile} or {baseline_profile} holds no time. Profile both engines again.")
        names = set() if model is None else {layer.name for layer in explanation.layers}
        explanation = replace(explanation, comparison=compare(kernels, baseline, names))
        _check_same_work(kernels, baseline, baseline_layer_info)
        _check_timed(kernels, profile)
        _check_timed(baseline, baseline_profile)
    if report is not None:
        explanation.write_report(report)
    return explanation


def explain(
    name: str, kernels: Sequence[Kernel], model: Model, ranges: Mapping[str, ShapeRange]
) -> Explanation:
    index = KernelIndex(kernels, [layer_name(node) for node in model.ir.graph])
    layers = [
        LayerCost(layer_name(node), index.precision_of(layer_name(node)), count)
        for node, count in multiply_adds(model, usual_feeds(model, ranges)).items()
    ]
    quantized = (
        model.has_qdq or bool(private_qdq(model)) or any(each.precision in QUANTIZED for each in kernels)
    )
    return Explanation(name, kernels, layers, list(_blocks(model, index)), quantized)


def _explain_alone(name: str, kernels: Sequence[Kernel]) -> Explanation:
    """Without the model, each arithmetic kernel counts as a layer, and only fused attention is visible."""
    working = [each for each in kernels if each.role in WEIGHTED_ROLES]
    return Explanation(
        name,
        kernels,
        [LayerCost(each.name, each.precision, each.multiply_adds) for each in working],
        [Block(each.name, each.precision, fused=True) for each in working if each.role == "attention"],
        quantized=any(each.precision in QUANTIZED for each in kernels),
    )


def _check_same_work(kernels: Sequence[Kernel], baseline: Sequence[Kernel], source: PathLike) -> None:
    """Only where every layer's size shows, since the two engines may hide different ones in fused blocks."""
    counts = [
        [each.multiply_adds for each in side if each.role in WEIGHTED_ROLES] for side in (kernels, baseline)
    ]
    if all(side and all(side) for side in counts):
        ours, theirs = (sum(filter(None, side)) for side in counts)
        if abs(ours - theirs) > _NOTABLE * ours:
            warn(
                f"{source} has {theirs / ours:.3g} times the engine's multiply-adds, so the speed-up means little. "
                "Build both from one model, with the same shapes."
            )


def _check_timed(kernels: Sequence[Kernel], profile: PathLike | None) -> None:
    if untimed := [each.name for each in kernels if each.role in WEIGHTED_ROLES and each.ms is None]:
        warn(
            f"{profile} has no time for {some(untimed, 3)}, which the speed-up therefore leaves out. "
            "Export the layers and the profile from the same engine."
        )


def _multiply_adds_in(layers: Sequence[LayerCost]) -> int:
    return sum(layer.multiply_adds or 0 for layer in layers)


def _blocks(quantized: Model, index: KernelIndex) -> Iterator[Block]:
    names = [layer_name(node) for node in quantized.ir.graph if operator(node) == "Attention"]
    causes: dict[str, str | None] = dict.fromkeys(names)
    if find_attention(quantized.ir.graph):
        model, plan = read_qdq(quantized)
        causes |= {
            layer_name(each.scores): unfused_because(each, plan, is_typed=False)
            for each in find_attention(model.ir.graph)
        }
    for name, cause in causes.items():
        # What happens inside an opaque kernel cannot be seen.
        if (kernel := index.kernel_of(name)) and kernel.role != "opaque":
            fused = kernel.role == "attention"
            yield Block(name, kernel.precision, fused, None if fused else cause)


def _check_speed(engine: Explanation) -> Iterator[Finding]:
    if (comparison := engine.comparison) is None:
        return
    if comparison.baseline_precision == "fp32":
        message = "The baseline runs in FP32, so part of the speed-up needs no quantization."
        yield Finding("fp32-baseline", "warning", None, message, "Compare with an FP16 engine.")
    if comparison.speedup < _WORTHWHILE_SPEEDUP:
        ours, theirs = engine.with_role("reformat"), [k for k in comparison.baseline if k.role == "reformat"]
        message = (
            f"The engine is {'slower' if comparison.speedup < 1 else 'hardly faster'} than its baseline. "
            f"It spends {total_ms(ours):.3g} ms on reformats, and the baseline {total_ms(theirs):.3g} ms."
        )
        remedy = "Act on the other findings and time it again. If it gains no more, ship the baseline."
        yield Finding("no-faster", "warning", None, message, remedy)
    if slower := comparison.slower:
        lost = sum(layer.ms - layer.baseline_ms for layer in slower)
        remedy = (
            f"Try leaving {some(comparison.exclude, 3)} in float, by quantizing again with {option('exclude')}."
            if comparison.exclude
            else "In float they would need reformats that cost as much as they lose, so leave them."
        )
        yield Finding(
            "slower-layers",
            "warning" if lost >= _NOTABLE * comparison.ms else "info",
            None,
            f"Against the baseline, the engine loses {lost:.2g} ms in {counted(len(slower), 'layer')}.",
            remedy,
        )


def _check_precisions(engine: Explanation) -> Iterator[Finding]:
    """The layers that the table leaves in float are there on purpose."""
    if escaped := [
        each.name for each in engine.layers if engine.is_pinned(each) and each.precision in QUANTIZED
    ]:
        yield Finding(
            "quantized-anyway",
            "warning",
            None,
            f"The table leaves {some(escaped, 3)} in float, but the engine does not, so it may be less accurate.",
            "Check the engine with `calib eval`.",
        )
    fallbacks = [each for each in engine.fallbacks if not engine.is_pinned(each)]
    if heaviest := sorted(fallbacks, key=lambda each: -(each.multiply_adds or 0)):
        share = _multiply_adds_in(heaviest) / (_multiply_adds_in(engine.layers) or 1)
        sentences = []
        if share:
            sentences.append(
                f"{percent(share)} of the multiply-adds are not quantized. "
                f"The largest float layer is '{heaviest[0].name}'."
            )
        # A recurrent layer, whose work is not counted, can be nearly all of a model's.
        if uncounted := [each.name for each in heaviest if not each.multiply_adds]:
            sentences.append(f"Some layers of unknown cost are not quantized: {some(uncounted, 3)}.")
        yield Finding(
            "float-layers",
            "warning" if share >= _NOTABLE or uncounted else "info",
            None,
            " ".join(sentences),
            "`calib lint` gives the reasons, for a Q/DQ model or for a table with --model. With a table, "
            "TensorRT also keeps a layer in float if that kernel measured faster.",
        )


def _check_attention(engine: Explanation) -> Iterator[Finding]:
    if unfused := [block for block in engine.attention if not block.fused]:
        cause = next((f", as {block.cause}" for block in unfused if block.cause), "")
        precisions = {block.precision for block in unfused}
        if not precisions.isdisjoint(QUANTIZED):
            remedy = (
                f"Leave attention in float, with {option('exclude')}. In INT8 it fuses only from Q/DQ nodes, never "
                f"from a table, and only for up to {INT8.attention.most_tokens} tokens."
            )
        elif "fp32" in precisions and not cause:
            remedy = f"Build with {option('fp16')}, since attention does not fuse in FP32."
        else:
            remedy = "For a Q/DQ model, `calib lint` tells what would let the block fuse, if anything would."
        yield Finding(
            "unfused-attention",
            "warning",
            None,
            f"Attention is not fused in {counted(len(unfused), 'block')}, such as that of '{unfused[0].name}'{cause}. "
            "Unfused attention is slower than fused FP16, even in INT8.",
            remedy,
        )


def _check_others(engine: Explanation) -> Iterator[Finding]:
    working = [each for each in engine.kernels if each.role != "reformat"]
    others = [each for each in engine.with_role("other") if each.precision != UNKNOWN]
    in_fp32 = [each for each in working if each.precision == "fp32"]
    has_float16 = any(each.precision in ("fp16", "bf16") for each in engine.kernels)
    # With FP16 allowed, a few sums and the outputs rightly stay in FP32.
    if in_fp32 and (not has_float16 or 2 * len(in_fp32) > max(len(others), 2)):
        yield Finding(
            "fp32-rest",
            "info" if (engine.time_share(in_fp32) or 1) < _NOTABLE else "warning",
            None,
            f"{_kernels_run(engine, in_fp32)} in FP32, which moves twice the data of FP16.",
            "FP16 is in use already, so these need the range of FP32, or measured faster in it."
            if has_float16
            else f"Build with {option('fp16')}. For TensorRT 11 and TensorRT-RTX, that makes the model float16.",
        )


def _check_reformats(engine: Explanation) -> Iterator[Finding]:
    if reformats := engine.with_role("reformat"):
        slowest = [shortened(each.name, 60) for each in sorted(reformats, key=lambda each: -(each.ms or 0))]
        yield Finding(
            "reformats",
            "warning" if (engine.time_share(reformats) or 0) >= _NOTABLE else "info",
            None,
            f"{_kernels_run(engine, reformats)} only to reformat or requantize: {some(slowest, 2)}.",
            "Those at the inputs and outputs are normal. For the others, `calib lint` finds float layers between "
            "quantized ones, broken fusions and unshared scales.",
        )


def _check_opaque(engine: Explanation) -> Iterator[Finding]:
    if opaque := engine.with_role("opaque"):
        yield Finding(
            "opaque-blocks",
            "info",
            None,
            f"{_kernels_run(engine, opaque)} whole subgraphs that TensorRT does not describe, so their layers "
            "are counted under the subgraph's input type.",
            "For DLA, `calib lint --dla` lists the layers that split the engine or leave INT8.",
        )


def _kernels_run(engine: Explanation, kernels: Sequence[Kernel]) -> str:
    """'3 of 40 kernels, with 12% of the time, run', to start a sentence."""
    share = engine.time_share(kernels)
    time = "" if share is None else f", with {percent(share)} of the time,"
    return (
        f"{len(kernels):,} of {counted(len(engine.kernels), 'kernel')}{time} run{'s' * (len(kernels) == 1)}"
    )
