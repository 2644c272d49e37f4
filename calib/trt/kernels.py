"""An engine's kernels, from TensorRT's descriptions: the inspector's JSON, trtexec's profile, and the log."""

import json
import math
import re
from collections import Counter, defaultdict, deque
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

from calib.errors import CalibError, warn
from calib.files import PathLike, read_bytes
from calib.text import some

UNKNOWN = "unknown"
QUANTIZED = ("int8", "fp8")
# From the narrowest to the widest, as types and tactics spell them. BFloat16 must be tried before Float.
PRECISIONS = {
    "int8": "int8|i8i8|i8f32|i88",
    "fp8": "fp8|e4m3",
    "bf16": "bf16|bfloat",
    "fp16": "fp16|half|f16f16|h884|h1688",
    "fp32": "fp32|float|f32f32",
}
NARROWEST_FIRST = [*PRECISIONS, UNKNOWN]

# An opaque kernel is a whole subgraph: on DLA, or compiled as one block by TensorRT 8.
Role = Literal["arithmetic", "attention", "opaque", "reformat", "other"]

WEIGHTED_ROLES = ("arithmetic", "attention", "opaque")

_ARITHMETIC = re.compile(r"conv|correlation|gemm|matrix|fullyconnected", re.IGNORECASE)
_FREE = ("NoOp", "Constant", "shape_call", "signal", "wait", "jmp", "cjmp")
# A generated kernel is named for its operations, each cut to three or four letters.
_GENERATED = re.compile(r"__myl_(?:bb\d+_\d+_)?((?:[A-Z][a-z]*)+)")
_DEQUANTIZES_FIRST = re.compile(r"__myl_(?![A-Za-z]*Rou[A-Za-z]*Fc)[A-Za-z]*Cast?Mul[A-Za-z]*Fc")
_MOVES, _REQUANTIZES = {"Mov", "Tra", "Res", "Cas"}, {"Mul", "Min", "Max", "Rou"}
_LOGGED = re.compile(
    r"^Name: (.*?), LayerType: (\w+), Inputs: \[(|.*?\})\], (?:Constants: .*?)?Outputs: \[(|.*?\})\]"
    r"(?:, TacticName: ([^,\n]*))?(?:.*Metadata: (.*))?",
    re.MULTILINE,
)
_LOGGED_TENSOR = re.compile(r"\{ Name: (.*?), Dimensions: .*?Datatype: ([^,}]*)")
_SPAN = re.compile(r"\{ForeignNode\[(.*?)\.\.\.(.*)\]\}")
_NEGLIGIBLE_TIME = 0.05
_EXPORT = "trtexec --profilingVerbosity=detailed --exportLayerInfo=layers.json --exportProfile=profile.json"


@dataclass(frozen=True)
class Kernel:
    """One step of an engine. It may compute several of the model's layers, or a part of one."""

    name: str
    role: Role
    precision: str
    # The model's nodes that it comes from, which TensorRT records from 8.6 on.
    nodes: tuple[str, ...] = ()
    multiply_adds: int | None = None
    ms: float | None = None
    writes_quantized: bool = False

    @property
    def parts(self) -> set[str]:
        """The nodes that its name lists."""
        return _names_in(self.name)


class KernelIndex:
    """Finds kernels by node name. `order`, the model's nodes, places those inside an opaque kernel."""

    def __init__(self, kernels: Sequence[Kernel], order: Sequence[str] = ()) -> None:
        self._named: dict[str, list[Kernel]] = defaultdict(list)
        self._related: dict[str, list[Kernel]] = defaultdict(list)
        self._spanning: dict[str, list[Kernel]] = defaultdict(list)
        places = {name: place for place, name in enumerate(order)}
        for kernel in kernels:
            for name in kernel.parts:
                self._named[name].append(kernel)
            for name in kernel.nodes:
                self._related[name].append(kernel)
            if not kernel.nodes and (span := _SPAN.match(kernel.name)):
                first, last = (
                    [places[name] for name in _names_in(end) if name in places] for end in span.groups()
                )
                # An end that is not one of the model's nodes is a constant or was added by the parser.
                for name in order[min(first, default=0) : max(last, default=len(order)) + 1]:
                    self._spanning[name].append(kernel)

    def kernel_of(self, node: str) -> Kernel | None:
        """The kernel that does the node's arithmetic.

        The kernels that quantize, pad and rescale around a layer carry its name too, but do not show its precision.
        """
        named, related = self._named[node], self._named[node] + self._related[node]
        candidates = (
            [each for each in named if each.role in ("arithmetic", "attention")]
            or [each for each in related if each.role in ("arithmetic", "attention")]
            or [each for each in related if each.role != "reformat"]
            or related
            or self._spanning[node]
        )
        return min(candidates, key=lambda kernel: NARROWEST_FIRST.index(kernel.precision), default=None)

    def precision_of(self, node: str) -> str:
        """The type of the data that goes into the node's arithmetic, or into the block that holds it."""
        kernel = self.kernel_of(node)
        return UNKNOWN if kernel is None else kernel.precision


def kernels_in_log(message: str) -> list[Kernel]:
    """The kernels in the `Layers:` message that TensorRT-RTX logs, which needs no GPU."""

    def tensors(text: str) -> list[dict[str, str]]:
        return [{"Name": name, "Datatype": kind} for name, kind in _LOGGED_TENSOR.findall(text)]

    keys = ("Name", "LayerType", "Inputs", "Outputs", "TacticName", "Metadata")
    return _kernels(
        dict(zip(keys, (name, kind, tensors(inputs), tensors(outputs), *rest), strict=True))
        for name, kind, inputs, outputs, *rest in _LOGGED.findall(message)
    )


def kernels_in_json(text: str | bytes) -> list[Kernel]:
    """The kernels in an engine inspector's JSON. An engine without details lists bare names, and has none."""
    return _kernels(each for each in json.loads(text, strict=False)["Layers"] if not isinstance(each, str))


def read_kernels(layer_info: PathLike, profile: PathLike | None = None) -> list[Kernel]:
    """The kernels in trtexec's --exportLayerInfo file, with the times in its --exportProfile file."""
    kernels = _read(layer_info, "--exportLayerInfo", kernels_in_json)
    if not kernels:
        raise CalibError(f"{layer_info} has no details of any layer. Build the engine again with: {_EXPORT}")
    if profile is None:
        return kernels
    times = _read(profile, "--exportProfile", _times)
    timed = [replace(each, ms=times[each.name].popleft()) if times[each.name] else each for each in kernels]
    if 2 * sum(each.ms is None for each in timed) > len(timed):
        raise CalibError(
            f"{profile} times other layers than {layer_info} lists. Export both files from the same engine."
        )
    unmatched = {name: sum(left) for name, left in times.items() if any(left)}
    if sum(unmatched.values()) > _NEGLIGIBLE_TIME * sum(each.ms or 0 for each in timed):
        warn(
            f"{profile}: {sum(unmatched.values()):.3g} ms are left out, since {layer_info} has no kernel for "
            f"{some(list(unmatched), 3)}. Check that both files are from the same engine."
        )
    return timed


def by_precision(items: Iterable[Any]) -> str:
    """'3 in INT8, 1 in FP16', for kernels, layers or blocks."""
    counts = Counter(each.precision for each in items)
    return ", ".join(f"{counts[name]:,} {in_words(name)}" for name in NARROWEST_FIRST if counts[name])


def in_words(precision: str) -> str:
    return "in another or an unknown type" if precision == UNKNOWN else f"in {precision.upper()}"


def _read(path: PathLike, flag: str, parse: Any) -> Any:
    data = read_bytes(path)
    try:
        return parse(data)
    except json.JSONDecodeError as error:
        cause = f"is cut off, or is not JSON ({error.msg.lower()}, line {error.lineno})"
    except (ArithmeticError, AttributeError, LookupError, RecursionError, TypeError, ValueError):
        cause = f"is not what trtexec writes for {flag}"
    raise CalibError(f"{path} {cause}. Make it with: {_EXPORT}")


def _times(text: bytes) -> dict[str, deque[float]]:
    times: dict[str, deque[float]] = defaultdict(deque)
    for entry in json.loads(text, strict=False):
        if entry.keys() != {"count"}:
            times[entry["name"]].append(float(entry["averageMs"]))
    return times


def _kernels(described: Iterable[dict[str, Any]]) -> list[Kernel]:
    # An engine lists its layers again for each further optimization profile.
    entries = [each for each in described if not re.search(r" \[profile [1-9]\d*\]", each["Name"])]
    kernels = []
    # Tensors whose type shows the engine's precision: not its inputs, nor a quantized layer's accumulators.
    informative = set()
    for entry in entries:
        role, inputs, outputs = _role(entry), entry.get("Inputs", []), entry.get("Outputs", [])
        weights = entry.get("Weights") or entry.get("ConvWeights") or {}
        if _DEQUANTIZES_FIRST.match(entry["Name"]):
            floats = [each for each in _types([*inputs, *outputs]) if each not in QUANTIZED]
            precision = [*floats, UNKNOWN][0]
        elif role == "other":
            inner = [each for each in inputs if each.get("Name") in informative]
            precision = max(_types(inner) or _types(outputs) or [UNKNOWN], key=NARROWEST_FIRST.index)
        else:
            # The first input decides, since a later one may be a residual that is added in float.
            # With dynamic shapes no tensor has a type, but the weights and the tactic still show it.
            hints = _named_in(weights.get("Type", ""), entry.get("TacticName", ""))
            precision = [*_types(inputs), *hints, *_types(outputs), UNKNOWN][0]
        if not (role == "arithmetic" and precision in QUANTIZED):
            informative |= {each.get("Name") for each in outputs}
        if entry["LayerType"] not in _FREE:
            nodes = [
                part.rpartition("]")[0].partition(" | ")[0]
                for part in entry.get("Metadata", "").split("[ONNX Layer: ")[1:]
            ]
            work = _multiply_adds(entry, weights.get("Count")) if role == "arithmetic" else None
            writes_quantized = any(each in QUANTIZED for each in _types(outputs))
            kernels.append(Kernel(entry["Name"], role, precision, tuple(nodes), work, None, writes_quantized))
    return kernels


def _role(entry: dict[str, Any]) -> Role:
    name, kind = entry["Name"], entry["LayerType"]
    generated = _GENERATED.match(name)
    steps = {step[:3] for step in re.findall("[A-Z][a-z]*", generated[1] if generated else "")}
    if "_gemm_mha" in name or "_gemm_mha" in entry.get("TacticName", ""):
        return "attention"
    if kind in ("DLA", "Myelin"):
        return "opaque"
    if _ARITHMETIC.search(kind) or "Fc" in steps:
        return "arithmetic"
    allowed = _MOVES | _REQUANTIZES if "Cas" in steps else _MOVES
    return "reformat" if kind == "Reformat" or (steps and steps <= allowed) else "other"


def _types(tensors: Sequence[dict[str, Any]]) -> list[str]:
    return _named_in(*(each.get("Datatype") or each.get("Format/Datatype", "") for each in tensors))


def _named_in(*texts: str) -> list[str]:
    """The precision in each of the texts that names one."""
    found = ([name for name, words in PRECISIONS.items() if re.search(words, text.lower())] for text in texts)
    return [names[0] for names in found if names]


def _multiply_adds(entry: dict[str, Any], weights: int | None) -> int | None:
    """For one sample if the batch is dynamic, and None if another axis is."""
    source, result = ((entry.get(side) or [{}])[0].get("Dimensions") for side in ("Inputs", "Outputs"))
    if not (source and result) or min(source[1:] + result[1:], default=1) < 0:
        return None
    if not weights:
        return abs(math.prod(result) * source[-1]) if "gemm" in entry["LayerType"].lower() else None
    if "ConvStride" in entry:  # A pool follows in the same kernel, so the output is not the convolution's.
        return abs(weights * math.prod(source) // source[1] // math.prod(entry["ConvStride"]))
    positions = source if "deconv" in entry["LayerType"].lower() else result
    return abs(weights * math.prod(positions) // positions[1])


def _names_in(kernel_name: str) -> set[str]:
    """A fused kernel's name joins those of its nodes."""
    parts = re.split(r" \+ | \|\| ", re.sub(r"_myl\d+_\d+$", "", kernel_name))
    return {*parts, *(name for part in parts for name in part.split("+"))}
