"""Problems that the statistics reveal by themselves, whichever method chooses the ranges."""

from collections import Counter
from collections.abc import Container, Iterator
from dataclasses import dataclass

from calib.stats.histogram import INT8_MAX, Histogram
from calib.stats.records import Tensor
from calib.stats.statistics import Statistics
from calib.text import counted

FEW_SAMPLES = 100
# Attention masks are -inf, the type's lowest value or, in BERT, -10,000.
_MASK_BELOW = -9000


@dataclass(frozen=True)
class Concern:
    """A problem with one tensor, or with the data if `tensor` is None. Leaving `in_float` unquantized fixes it."""

    rule: str
    tensor: str | None
    message: str
    remedy: str
    in_float: tuple[str, ...] = ()


def concerns(statistics: Statistics, quantized: Container[str] | None = None) -> list[Concern]:
    """The concerns in graph order. Given a table as `quantized`, only the tensors in it are checked."""
    found = []
    if statistics.samples < FEW_SAMPLES:
        message = f"Only {counted(statistics.samples, 'sample')} went into the ranges, which may be too few."
        remedy = "Calibrate on a few hundred samples like those that the model gets in deployment."
        found.append(Concern("few-samples", None, message, remedy))
    for tensor in statistics.tensors:
        if quantized is None or tensor.name in quantized:
            found += _check_values(tensor.name, statistics.histograms[tensor.name])
            if tensor.op == "Concat":
                found += _check_concat(tensor, statistics)
    return found


def is_transformer(statistics: Statistics) -> bool:
    """Whether it has attention and more linear layers than convolutions, unlike a CNN with one attention block."""
    ops = Counter(tensor.op for tensor in statistics.tensors)
    products = sum(tensor.op == "MatMul" and len(tensor.inputs) == 2 for tensor in statistics.tensors)
    has_attention = any(op.endswith("Attention") for op in ops) or (ops["Softmax"] > 0 and products >= 2)
    return has_attention and ops["MatMul"] - products + ops["Gemm"] > ops["Conv"]


def _check_values(name: str, histogram: Histogram) -> Iterator[Concern]:
    if histogram.nans or histogram.positive_infinities:
        message = f"'{name}' holds {counted(histogram.non_finite, 'NaN or infinite value')}, which its range ignores."
        remedy = "Check the preprocessing, or keep such tensors in float."
        yield Concern("non-finite", name, message, remedy, (name,))
    elif _is_mask(histogram):
        lowest = "-inf" if histogram.negative_infinities else f"{histogram.minimum:.3g}"
        message = f"'{name}' holds {lowest}, like an attention mask, which INT8 cannot represent."
        yield Concern("mask", name, message, "Keep such tensors in float.", (name,))
    elif not histogram.peak:
        state = "zero" if histogram.total else "empty"
        message = f"'{name}' is {state} on every sample, so its range is a guess."
        remedy = "Add samples that activate such tensors, or keep them in float."
        yield Concern("all-zero", name, message, remedy, (name,))


def _is_mask(histogram: Histogram) -> bool:
    """Whether it has a far negative spike, with nothing between that and the other values."""
    if histogram.negative_infinities:
        return True
    if histogram.minimum > _MASK_BELOW or histogram.maximum > histogram.peak / 20:
        return False
    return histogram.clipped_share(histogram.peak / 20) == histogram.clipped_share(histogram.peak / 2)


def _check_concat(concat: Tensor, statistics: Statistics) -> Iterator[Concern]:
    peaks = {name: peak for name in concat.inputs if (peak := statistics.histograms[name].peak)}
    if not peaks:
        return
    small, large = min(peaks, key=peaks.__getitem__), max(peaks, key=peaks.__getitem__)
    levels = peaks[small] / (peaks[large] / INT8_MAX)
    if levels >= 2 or _is_mask(statistics.histograms[large]):
        return
    head = {concat.name: concat}
    for tensor in statistics.tensors:
        if (tensor.scale_from or tensor.op == "Concat") and any(name in head for name in tensor.inputs):
            head[tensor.name] = tensor
    is_head = any(tensor.is_output for tensor in head.values())
    if levels <= 0.5 or is_head:
        result = "to zero" if levels <= 0.5 else "to one of at most three levels"
        message = (
            f"'{concat.name}' concatenates '{large}' (up to {peaks[large]:.4g}) and '{small}' (up to "
            f"{peaks[small]:.4g}). One scale would round every {'score' if is_head else 'value'} in '{small}' {result}."
        )
        remedy = f"Keep {'the head' if is_head else 'these tensors'} in float."
        yield Concern("mixed-ranges", concat.name, message, remedy, (*concat.inputs, *head))
