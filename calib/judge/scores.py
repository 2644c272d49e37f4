"""An evaluation's figures as rows of text, for the terminal, the page and notebooks."""

from collections.abc import Iterator, Sequence

from calib.judge.gates import Figures, layer_counts, quantized_layers
from calib.judge.verdict import verdict_on
from calib.text import counted, notebook_html, printable

_PAIRED = {
    "detections": "Detections",
    "top1": "Top-1",
    "top5": "Top-5",
    "map": "mAP 50-95",
    "map50": "mAP 50",
    "metric": "Metric",
}
_AGREEMENTS = {"classify": "Top-1 agreement", "embed": "Neighbours kept"}


def caption(results: Sequence[Figures]) -> str:
    engines = sum(each["as"] == "engine" for each in results)
    how = "Quantization is simulated, not run on an engine."
    if engines:
        how = "It ran on an engine." if engines == len(results) else "All but the engine are simulated."
    layout = f", with outputs read as {results[0]['layout']}" if "layout" in results[0] else ""
    return f"Evaluated on {counted(results[0]['samples'], 'sample')}{layout}. {how}"


def figure_table(results: Sequence[Figures]) -> list[list[str]]:
    """The headings and the rows. The float model has a column only if it has figures of its own."""
    rows = list(figure_rows(results))
    table = [["", "FP32", *(each["name"] for each in results)], *rows]
    return table if any(row[1] for row in rows) else [[row[0], *row[2:]] for row in table]


def notebook_summary(results: Sequence[Figures]) -> str:
    """The verdicts over the figures, as HTML."""
    import pandas as pd

    (_, *names), *rows = figure_table(results)
    frame = pd.DataFrame([row[1:] for row in rows], [row[0] for row in rows], [*map(printable, names)])
    return notebook_html(
        " ".join([*(verdict_on(each).headline for each in results), caption(results)]), frame
    )


def figure_rows(results: Sequence[Figures]) -> Iterator[list[str]]:
    """Each row has a title, the float model's figure if there is one, and each quantized model's."""
    first = results[0]

    def row(title: str, key: str, exact: str = "") -> Iterator[list[str]]:
        if any(key in each for each in results):
            yield [title, exact, *(_cell(each, key) for each in results)]

    has_engine = any(each["as"] == "engine" for each in results)
    yield ["Run as" if has_engine else "Simulated as", "", *(each["as"] for each in results)]
    used = [name for name in layer_counts(first) if any(each[f"layers_{name}"] for each in results)]
    # A model that quantizes nothing must say so.
    for name in ["int8", *used] if used and not any(map(quantized_layers, results)) else used:
        yield from row(f"Layers in {name.upper()}", f"layers_{name}")
    yield from row("Latency", "latency_ms")
    yield from row("Logit SQNR" if first["task"] == "classify" else "SQNR", "sqnr_db")
    yield from row("Mean cosine", "cosine")
    yield from row("Worst sample's cosine", "cosine_min")
    yield from row("mAP against FP32", "map_agreement")
    if "agreement_interval" in first:
        yield from row(_AGREEMENTS.get(first["task"], "FP32 detections kept"), "agreement")
    for key, title in _PAIRED.items():
        if f"{key}_fp32" in first:
            yield from row(title, f"{key}_int8", _cell(first, f"{key}_fp32"))
    if "drop_interval" in first:
        yield from row("mAP drop" if "layout" in first else "Top-1 drop", "drop")


def _cell(figures: Figures, key: str) -> str:
    value, interval = figures.get(key), figures.get(f"{key}_interval")
    if value is None:
        return "FP32 finds none" if key.endswith("agreement") else ""
    if key.startswith("layers"):
        return f"{value} of {quantized_layers(figures) + figures['layers_float']}"
    if key == "sqnr_db":
        return f"{value:.1f} dB" + (" before the head" if figures.get("sqnr_before_head") else "")
    if key == "latency_ms":
        return f"{value:.2f} ms"
    if key.startswith("cosine"):
        return f"{value:.5f}"
    if key.startswith(("metric", "detections")):
        return f"{value:,.6g}"
    return f"{value:.1%}" + (f" [{100 * interval[0]:.1f}, {100 * interval[1]:.1f}]" if interval else "")


def step_table(steps: Sequence[Figures], *, has_table: bool) -> list[list[str]]:
    """The titles, and a row for each step that `tune` tried."""
    rows = [["Step", "SQNR dB", "Agreement", "Kept in"]]
    for each in steps:
        agreement = "" if each["agreement"] is None else f"{each['agreement']:.1%}"
        rows.append([each["step"], f"{each['sqnr_db']:.1f}", agreement, kept_in(each, has_table=has_table)])
    return rows


def kept_in(step: Figures, *, has_table: bool) -> str:
    """Which of the files that `tune` writes contain this step."""
    if not step["kept"]:
        return ""
    if not has_table:
        return "the Q/DQ model"
    return "the Q/DQ model only" if step["needs_qdq"] else "the table and the Q/DQ model"


def class_name(entry: Figures) -> str:
    return entry["name"] or f"class {entry['class']}"


def costliest_classes(figures: Figures) -> list[Figures]:
    """Sorted by each class's loss times its count, so that a class seen once does not come first by chance."""
    return sorted(figures.get("per_class", ()), key=lambda c: (c["int8"] - c["fp32"]) * c["count"])
