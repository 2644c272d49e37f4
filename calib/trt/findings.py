"""What is likely to make an engine slow, and how to fix it."""

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

from calib.audit.formatting import percent
from calib.audit.names import shortened
from calib.audit.rules.attention import FUSE_IT
from calib.findings import Finding
from calib.quantize.plan.spec import INT8
from calib.text import counted, some
from calib.trt.kernels import QUANTIZED, UNKNOWN, Kernel

if TYPE_CHECKING:
    from calib.trt.explain import Explanation

# The share of the multiply-adds, or of the time, from which a finding is a warning.
_NOTABLE = 0.1
_FUSE_IN_FP16 = (
    "Build with --fp16, and leave attention in float. In INT8 it fuses only from Q/DQ nodes, never from a table, "
    f"and only for up to {INT8.attention.most_tokens} tokens."
)


def findings_of(engine: "Explanation") -> list[Finding]:
    """The warnings first, then the notes."""
    checks = (_check_precisions, _check_attention, _check_others, _check_reformats, _check_opaque)
    return sorted((each for check in checks for each in check(engine)), key=lambda f: f.severity == "info")


def _check_precisions(engine: "Explanation") -> Iterator[Finding]:
    share = sum(part for precision, part in engine.shares.items() if precision not in (*QUANTIZED, UNKNOWN))
    if heaviest := sorted(engine.fallbacks, key=lambda each: -(each.multiply_adds or 0)):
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


def _check_attention(engine: "Explanation") -> Iterator[Finding]:
    if unfused := [block for block in engine.attention if not block.fused]:
        cause = next((f", as {block.cause}" for block in unfused if block.cause), "")
        yield Finding(
            "unfused-attention",
            "warning",
            None,
            f"Attention is not fused in {counted(len(unfused), 'block')}, such as that of '{unfused[0].name}'{cause}. "
            "Unfused attention is slower than fused FP16, even in INT8.",
            FUSE_IT if cause else _FUSE_IN_FP16,
        )


def _check_others(engine: "Explanation") -> Iterator[Finding]:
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
            "Build with --fp16. TensorRT 11 and TensorRT-RTX need a float16 model, which `calib build --fp16` makes.",
        )


def _check_reformats(engine: "Explanation") -> Iterator[Finding]:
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


def _check_opaque(engine: "Explanation") -> Iterator[Finding]:
    if opaque := engine.with_role("opaque"):
        yield Finding(
            "opaque-blocks",
            "info",
            None,
            f"{_kernels_run(engine, opaque)} whole subgraphs that TensorRT does not describe, so their layers "
            "are counted under the subgraph's input type.",
            "For DLA, `calib lint --dla` lists the layers that split the engine or leave INT8.",
        )


def _kernels_run(engine: "Explanation", kernels: Sequence[Kernel]) -> str:
    """'3 of 40 kernels, with 12% of the time, run', to start a sentence."""
    share = engine.time_share(kernels)
    time = "" if share is None else f", with {percent(share)} of the time,"
    return (
        f"{len(kernels):,} of {counted(len(engine.kernels), 'kernel')}{time} run{'s' * (len(kernels) == 1)}"
    )
