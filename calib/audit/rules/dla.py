"""The layers that would leave Orin's DLA, or leave INT8 on it, by the restrictions that NVIDIA documents."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence

import onnx_ir as ir

from calib.audit.formatting import decimal
from calib.errors import option
from calib.findings import Finding
from calib.graph.model import Model
from calib.graph.operators import Trait, has_trait, operator
from calib.graph.patterns.fusion import padded_convolution
from calib.graph.queries import (
    activation_inputs,
    constant,
    dimensions,
    is_constant,
    label,
    layer_name,
    name_of,
    operand,
    optional,
    writes,
)
from calib.table.scale import is_usable, range_of

_LARGEST_BATCH, _LARGEST_SIZE = 4096, 8192
_IN_FP16 = ("LRN", "Sigmoid", "Softmax", "Tanh")
_ON_GPU = (
    "Each GPU layer splits the DLA engine and adds copies. Replace it, or move it to the start or the end."
)

# A range that DLA widens by no more than this loses at most one bit.
_HARMLESS_WIDENING = 2

Rule = Callable[[ir.Node], Iterator[str]]


def check_dla(model: Model, scales: Mapping[str, float] | None) -> Iterator[Finding]:
    """`scales` are a table's, or None where there is no table."""
    for spec in model.inputs:
        if spec.shape is None or None in spec.shape:
            message = "This input has a dynamic axis, and DLA needs static shapes."
            yield Finding("dla-dynamic", "info", spec.name, message, f"Build with {option('shapes')} only.")
    for node in model.ir.graph:
        if _is_shape_arithmetic(node, model) or padded_convolution(node):
            continue
        name, op = layer_name(node), operator(node)
        causes = [*_RULES[op](node), *_sizes(node)] if op in _RULES else [f"DLA does not support {op}"]
        if causes:
            yield Finding("dla-fallback", "warning", name, f"'{name}' runs on the GPU: {causes[0]}.", _ON_GPU)
            continue
        tensors = map(name_of, (*activation_inputs(node), *writes(node)))
        missing = [
            t for t in tensors if scales is not None and t not in scales and t not in model.shape_tensors
        ]
        if missing or op in _IN_FP16:
            cause = f"the table has no scale for '{missing[0]}'" if missing else f"DLA computes {op} in FP16"
            remedy = "Build with FP16 too, as `calib build` does, or the layer may fall back to the GPU."
            yield Finding("dla-fp16", "warning", name, f"'{name}' does not run in INT8: {cause}.", remedy)
        elif scales is not None:
            yield from _check_ranges(node, scales)


def _check_ranges(node: ir.Node, scales: Mapping[str, float]) -> Iterator[Finding]:
    """In INT8, a pool's input and output must have one range, and so must an elementwise layer's inputs (NvInfer.h)."""
    is_pool = operator(node) in ("AveragePool", "GlobalMaxPool", "MaxPool")
    if not (is_pool or has_trait(node, Trait.POINTWISE)):
        return
    tensors = map(name_of, [*activation_inputs(node), *(node.outputs[:1] if is_pool else ())])
    ranges = {name: range_of(scales[name]) for name in tensors if is_usable(scales.get(name, 0))}
    if ranges and (widest := max(ranges.values())) > _HARMLESS_WIDENING * min(ranges.values()):
        narrow, wide = (pick(ranges, key=ranges.__getitem__) for pick in (min, max))
        message = (
            f"'{narrow}' has the range {decimal(ranges[narrow])}, but DLA needs it to equal that of '{wide}', "
            f"{decimal(widest)}, since they meet at {label(node)}."
        )
        remedy = "Give it the larger range with `calib convert --set-range`, and measure that table with `calib eval`."
        yield Finding("dla-ranges", "warning", narrow, message, remedy)


def _is_shape_arithmetic(node: ir.Node, model: Model) -> bool:
    """Static shapes fold it away, unlike an ArgMax, which makes integers out of data."""
    sources = [] if has_trait(node, Trait.MEASURES) else activation_inputs(node)
    return model.shape_tensors.issuperset(map(name_of, (*sources, *writes(node))))


def _sizes(node: ir.Node) -> Iterator[str]:
    for value in (*activation_inputs(node), *writes(node)):
        shape = [size or 1 for size in dimensions(value) or ()]
        # All but the last three axes count as the batch.
        batch_axes = max(len(shape) - 3, 1)
        if (batch := math.prod(shape[:batch_axes])) > _LARGEST_BATCH:
            yield f"its batch size is {batch:,}, and the limit is {_LARGEST_BATCH:,}"
        if (size := max(shape[batch_axes:], default=1)) > _LARGEST_SIZE:
            yield f"it has an axis of size {size:,}, and the limit is {_LARGEST_SIZE:,}"


def _rank(node: ir.Node) -> int:
    return len(operand(node, 0).shape or range(4))


def _at_most(node: ir.Node, **limits: int) -> Iterator[str]:
    for attribute, limit in limits.items():
        if (largest := max(node.attributes.get_ints(attribute) or [0])) > limit:
            yield f"its {attribute} reach {largest}, and the limit is {limit}"


def _window(sizes: Sequence[int | None], limit: int) -> Iterator[str]:
    if len(sizes) > 2:
        yield "it has three spatial axes"
    if (largest := max(filter(None, sizes), default=0)) > limit:
        yield f"its window is {largest} wide, and the limit is {limit}"


def _constant_weights(node: ir.Node) -> Iterator[str]:
    if not is_constant(node.inputs[1]):
        yield "its second input is not constant"


def _convolution(node: ir.Node) -> Iterator[str]:
    kernel = (dimensions(operand(node, 1)) or ())[2:]
    yield from (*_constant_weights(node), *_window(kernel, 32))
    yield from _at_most(node, strides=8, dilations=32, pads=31)
    pads = node.attributes.get_ints("pads", ())
    if any(size and pad >= size for pad, size in zip(pads, kernel * 2, strict=False)):
        yield "its padding is not smaller than its kernel"


def _deconvolution(node: ir.Node) -> Iterator[str]:
    kernel = (dimensions(operand(node, 1)) or ())[2:]
    yield from (*_constant_weights(node), *_at_most(node, pads=0, dilations=1))
    if set(kernel) not in ({1, 64}, {1, 96}, {1, 128}):
        yield from (*_window(kernel, 32), *_at_most(node, strides=32))
    if node.attributes.get_int("group", 1) > 1:
        yield "it is a grouped deconvolution"


def _pool(node: ir.Node) -> Iterator[str]:
    yield from _window(node.attributes.get_ints("kernel_shape", ()), 8)
    yield from _at_most(node, strides=16, pads=7)


def _concat(node: ir.Node) -> Iterator[str]:
    if node.attributes.get_int("axis", 1) % _rank(node) != _rank(node) - 3:
        yield "it does not concatenate along the channel axis, the third from the end"


def _shuffle(node: ir.Node) -> Iterator[str]:
    source, result = dimensions(operand(node, 0)), dimensions(node.outputs[0])
    moves_batch = operator(node) == "Transpose" and (node.attributes.get_ints("perm") or [-1])[0] != 0
    if any(shape is not None and len(shape) != 4 for shape in (source, result)):
        yield "its input and output are not both 4-D"
    elif moves_batch or (source and result and source[0] and result[0] and source[0] != result[0]):
        yield "it changes the batch axis"


def _slice(node: ir.Node) -> Iterator[str]:
    yield from _shuffle(node)
    if operator(node) == "Slice" and is_constant(steps := optional(node, 4)) and (constant(steps) != 1).any():
        yield "its steps are not all 1"


def _softmax(node: ir.Node) -> Iterator[str]:
    shape = [size or 1 for size in dimensions(operand(node, 0)) or ()]
    axis = node.attributes.get_int("axis", -1) % _rank(node)
    if axis == 0:
        yield "its axis is the batch axis"
    elif shape and math.prod(shape[1:]) > shape[axis] > 1024:
        yield f"its axis has size {shape[axis]:,}, and the limit is 1,024 unless all other axes have size 1"


def _resize(node: ir.Node) -> Iterator[str]:
    mode = node.attributes.get_string("mode", "nearest")
    grid = node.attributes.get_string("coordinate_transformation_mode", "half_pixel").removeprefix("pytorch_")
    rounding = node.attributes.get_string("nearest_mode", "round_prefer_floor")
    is_floored = (mode, grid, rounding) == ("nearest", "asymmetric", "floor")
    is_centred = grid == "half_pixel" and (mode == "linear" or (mode == "nearest" and "round" in rounding))
    if not (is_floored or is_centred):
        yield f"DLA has no {mode} resize with {grid} coordinates" + f" and {rounding}" * (mode == "nearest")
    most = 32 if mode == "nearest" else 4
    pairs = zip(dimensions(operand(node, 0)) or (), dimensions(node.outputs[0]) or (), strict=False)
    if any(old and new and (new % old or new > most * old) for old, new in pairs):
        yield f"its scale factors are not whole numbers up to {most}"


def _lrn(node: ir.Node) -> Iterator[str]:
    if node.attributes.get_int("size") not in (3, 5, 7, 9):
        yield "its size is not 3, 5, 7 or 9"


_UNRESTRICTED = (
    "Abs Add Atanh BatchNormalization Cast Clip Cos Div Dropout Equal GlobalMaxPool Greater Identity LeakyRelu "
    "Less Max Min Mul Pow ReduceMax Relu Sigmoid Sin Sub Sum Tanh Upsample"
)
_RULES: dict[str, Rule] = {
    **dict.fromkeys(_UNRESTRICTED.split(), lambda _: iter(())),
    **dict.fromkeys(("Gemm", "MatMul", "PRelu"), _constant_weights),
    **dict.fromkeys(("AveragePool", "MaxPool"), _pool),
    **dict.fromkeys(("Flatten", "Reshape", "Squeeze", "Transpose", "Unsqueeze"), _shuffle),
    **dict.fromkeys(("Slice", "Split"), _slice),
    "Concat": _concat,
    "Conv": _convolution,
    "ConvTranspose": _deconvolution,
    "LRN": _lrn,
    "Resize": _resize,
    "Softmax": _softmax,
}
