"""Problems that the statistics reveal by themselves, whichever method chooses the ranges."""

from collections.abc import Container, Iterator

from calib.findings import Finding
from calib.graph.outline import Tensor
from calib.stats.histogram import INT8_MAX, Histogram
from calib.stats.statistics import Statistics
from calib.text import counted

FEW_SAMPLES = 32
# Attention masks are -inf, the type's lowest value or, in BERT, -10,000.
_MASK_BELOW = -9000


def check(statistics: Statistics, quantized: Container[str] | None = None) -> list[Finding]:
    """The findings in graph order. Given a table as `quantized`, only the tensors in it are checked."""
    found = []
    if statistics.samples < FEW_SAMPLES:
        message = f"Only {counted(statistics.samples, 'sample')} went into the ranges, which may be too few."
        remedy = "Calibrate on a few hundred samples like those that the model gets in deployment."
        found.append(Finding("few-samples", "warning", None, message, remedy))
    for tensor in statistics.tensors:
        if quantized is None or tensor.name in quantized:
            found += _check_values(tensor.name, statistics.histograms[tensor.name])
            if tensor.op == "Concat":
                found += _check_concat(tensor, statistics)
    return found


def is_mask(histogram: Histogram) -> bool:
    """Whether it has a far negative spike, with nothing between that and the other values."""
    if histogram.negative_infinities:
        return True
    if histogram.minimum > _MASK_BELOW or histogram.maximum > histogram.peak / 20:
        return False
    return histogram.clipped_share(histogram.peak / 20) == histogram.clipped_share(histogram.peak / 2)


def _check_values(name: str, histogram: Histogram) -> Iterator[Finding]:
    if histogram.nans or histogram.positive_infinities:
        message = f"'{name}' holds {counted(histogram.non_finite, 'NaN or infinite value')}, which its range ignores."
        remedy = "Check the preprocessing, or keep such tensors in float."
        yield Finding("non-finite", "warning", name, message, remedy)
    elif is_mask(histogram):
        lowest = "-inf" if histogram.negative_infinities else f"{histogram.minimum:.3g}"
        message = f"'{name}' holds {lowest}, like an attention mask, which INT8 cannot represent."
        yield Finding("mask", "warning", name, message, "Keep such tensors in float.")
    elif not histogram.peak:
        state = "zero" if histogram.total else "empty"
        message = f"'{name}' is {state} on every sample, so its range is a guess."
        remedy = "Add samples that activate such tensors, or keep them in float."
        yield Finding("all-zero", "warning", name, message, remedy)


def _check_concat(concat: Tensor, statistics: Statistics) -> Iterator[Finding]:
    peaks = {name: peak for name in concat.inputs if (peak := statistics.histograms[name].peak)}
    if not peaks:
        return
    small, large = min(peaks, key=peaks.__getitem__), max(peaks, key=peaks.__getitem__)
    levels = peaks[small] / (peaks[large] / INT8_MAX)
    if levels >= 2 or is_mask(statistics.histograms[large]):
        return
    is_head = concat.name in statistics.head or _is_passed_to_an_output(concat, statistics)
    if levels <= 0.5 or is_head:
        result = "to zero" if levels <= 0.5 else "to one of at most three levels"
        message = (
            f"'{concat.name}' concatenates '{large}' (up to {peaks[large]:.4g}) and '{small}' (up to "
            f"{peaks[small]:.4g}). One scale would round every {'score' if is_head else 'value'} in '{small}' {result}."
        )
        remedy = f"Keep {'the head' if is_head else 'these tensors'} in float."
        yield Finding("mixed-ranges", "warning", concat.name, message, remedy)


def _is_passed_to_an_output(concat: Tensor, statistics: Statistics) -> bool:
    copies = {concat.name: concat}
    for tensor in statistics.tensors:
        if (tensor.scale_from or tensor.op == "Concat") and any(name in copies for name in tensor.inputs):
            copies[tensor.name] = tensor
    return any(tensor.is_output for tensor in copies.values())
