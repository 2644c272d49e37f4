"""What `eval` and `tune` print, and their exit code."""

from collections.abc import Iterable, Iterator, Sequence

import typer

from calib.audit.commands import ending_in
from calib.cli.output import FINDING, Format, columns, complain, show_result
from calib.judge.gates import Figures
from calib.judge.scores import caption, class_name, costliest_classes, figure_table, step_table
from calib.text import counted, some

_LAYERS_SHOWN, _CLASSES_SHOWN = 10, 5


def finish(figures: Figures, summary: Iterable[str], format: Format) -> None:
    """Print the result and its verdict, and exit with 1 if a gate was missed."""
    verdict = figures["verdict"]
    advice = ending_in(verdict["remedy"], verdict["command"])
    show_result(format, figures, *summary, "", f"{verdict['headline']} {verdict['evidence']}", advice)
    for line in figures["missed"]:
        complain("missed", line)
    if figures["missed"]:
        raise typer.Exit(FINDING)


def eval_summary(results: Sequence[Figures], layers: Sequence[Figures]) -> Iterator[str]:
    yield from (f"{caption(results)} Brackets hold 95% confidence intervals.", "")
    yield from columns(figure_table(results))
    if "map_fp32" in (first := results[0]):
        yield from (
            "",
            f"The mAP 50-95 of {first['name']} by object size, and in the classes that lose most:",
        )
        yield from columns(_size_and_class_rows(first), right=(0, 1, 2))
    yield from ("", *columns(_output_rows(results), right=(0, 1, 2)))
    if layers:
        count = counted(len(layers), "layer")
        yield from (
            "",
            f"The most sensitive of {count}, by the output SQNR in dB with only that part quantized:",
        )
        yield from columns(_layer_rows(layers), right=(0, 1, 2))


def _size_and_class_rows(figures: Figures) -> Iterator[list[str]]:
    yield ["Objects", "FP32", "Quantized", "Size or class"]
    worst = [each for each in costliest_classes(figures)[:_CLASSES_SHOWN] if each["int8"] < each["fp32"]]
    for each in (*figures["per_size"], *worst):
        name = f"{each['size']} objects" if each.get("size") else class_name(each)
        yield [f"{each['count']:,}", f"{each['fp32']:.1%}", f"{each['int8']:.1%}", name]


def _output_rows(results: Sequence[Figures]) -> Iterator[list[str]]:
    yield ["SQNR dB", "Cosine", "Minkowski", "Output"]
    for result in results:
        for each in result["outputs"]:
            name = each["name"] + (f" ({result['name']})" if len(results) > 1 else "")
            yield [f"{each['sqnr_db']:.1f}", f"{each['cosine']:.5f}", f"{each['minkowski']:.4g}", name]


def _layer_rows(layers: Sequence[Figures]) -> Iterator[list[str]]:
    yield ["Weights", "Activations", "Multiply-adds", "Layer"]
    total = sum(each["macs"] for each in layers) or 1
    for each in layers[:_LAYERS_SHOWN]:
        weights = f"{each['weights_sqnr_db']:.1f}".replace("nan", "-")
        yield [weights, f"{each['activations_sqnr_db']:.1f}", f"{each['macs'] / total:.1%}", each["layer"]]


def tune_summary(figures: Figures, has_table: bool, fp16: bool) -> Iterator[str]:
    fitted, held_out = counted(figures["samples_fitted"], "sample"), figures["samples_held_out"]
    yield from (f"Tuned on {fitted} and evaluated on {held_out:,} others, in simulation.", "")
    yield from (*columns(step_table(figures["steps"], has_table=has_table), right=(1, 2)), "")
    if fp16:
        yield "The steps are measured before --fp16, and the Q/DQ model below is measured after it."
    if added := figures["multiplications_added"]:
        yield f"Smoothing added {counted(added, 'Mul node')}, where its factors could not be folded into a layer."
    floats = figures["float_layers"]
    yield f"{counted(len(floats), 'layer')} in float, with {figures['float_macs_share']:.1%} of the multiply-adds."
    by_reason: dict[str, list[str]] = {}
    for each in floats:
        remark = " (in the Q/DQ model only)" if has_table and each["needs_qdq"] else ""
        by_reason.setdefault(each["reason"] + remark, []).append(each["layer"])
    for reason, layers in by_reason.items():
        if len(layers) > _LAYERS_SHOWN:
            yield f"  Each of {some(layers, 3)}: {reason}"
        else:
            yield from (f"  {layer}: {reason}" for layer in layers)
    table, export = (figures[key] or "(not written)" for key in ("table", "export"))
    if has_table:
        yield f"Table {table}: {figures['table_sqnr_db']:.1f} dB, as a calibration cache for TensorRT 10 or DLA."
    before = f"{figures['method_sqnr_db']:.1f} dB for {figures['method']}, the best method without tuning"
    yield f"Q/DQ model {export}: {figures['sqnr_db']:.1f} dB, against {before}."
