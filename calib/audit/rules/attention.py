"""Predicts which attention blocks TensorRT runs as one kernel."""

from collections.abc import Iterator

import onnx_ir as ir

from calib.findings import NO_ACTION, Finding
from calib.graph.model import Model
from calib.graph.operators import Trait, has_trait, operator
from calib.graph.patterns.attention import Attention, Kernels, data_readers, find_attention, why_unfused
from calib.graph.patterns.layers import Edge, edges_from
from calib.graph.queries import dimensions, name_of
from calib.quantize.plan.plan import Plan
from calib.quantize.plan.spec import FP8

FUSE_IT = "Quantize with `calib tune` and --fp16, which keeps a block in FP16 if it would not fuse."
_OPERANDS = ("Q", "K", "the Softmax's output", "V")
_FLOAT16_KERNELS = Kernels(range(16, 257))


def check_attention(model: Model, plan: Plan, *, is_typed: bool) -> Iterator[Finding]:
    """`model` and `plan` are those that `read_qdq` gives."""
    for block in find_attention(model.ir.graph):
        name = block.softmax.name or name_of(block.softmax.outputs[0])
        if cause := unfused_because(block, plan, is_typed=is_typed):
            message = f"'{name}' is in an attention block that TensorRT will not fuse, because {cause}."
            yield Finding("unfused-attention", "warning", name, message, FUSE_IT)
            continue
        spec = plan.specs.get(Edge.into(block.scores, 0))
        most = spec and spec.format.attention.most_tokens
        is_dynamic = not all((dimensions(block.scores.outputs[0]) or [None])[-2:])
        limit = f", if the engine is built for at most {most} tokens" if most and is_dynamic else ""
        message = f"'{name}' is in an attention block that fuses in {spec.format if spec else 'FP16'}{limit}."
        yield Finding("fused-attention", "info", name, message, NO_ACTION)


def unfused_because(block: Attention, plan: Plan, *, is_typed: bool) -> str | None:
    """`is_typed` means a strongly typed build. TensorRT 8 to 10 may otherwise run a float32 model in FP16."""
    specs = [plan.specs.get(Edge.into(node, index)) for node in (block.scores, block.mix) for index in (0, 1)]
    shapes = [dimensions(value) for value in block.operands]
    if not any(specs):
        is_float32 = is_typed and block.operands[0].dtype == ir.DataType.FLOAT
        return "it is in float32" if is_float32 else why_unfused(block, _FLOAT16_KERNELS, shapes)
    if specs[0] is None or not all(specs):
        missing = (part for part, spec in zip(_OPERANDS, specs, strict=True) if not spec)
        return f"it has no Q/DQ nodes on {' or '.join(missing)}"
    if cause := why_unfused(block, specs[0].format.attention, shapes):
        return cause
    if block.guard is not None:
        return "IsNaN and Where follow its Softmax"
    if specs[0].format is FP8 or _gets_quantized(block.mix.outputs[0], plan):
        return None
    return "it has no Q/DQ nodes on its output"


def _gets_quantized(value: ir.Value, plan: Plan) -> bool:
    """Whether `value` is quantized, either directly or after being cast and rearranged."""
    movers = (
        node for node in data_readers(value) if has_trait(node, Trait.REARRANGES) or operator(node) == "Cast"
    )
    return any(edge in plan.specs for edge in edges_from(value)) or any(
        _gets_quantized(node.outputs[0], plan) for node in movers
    )
