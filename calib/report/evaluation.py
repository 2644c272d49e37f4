"""The result of `eval` or `tune` as an HTML report."""

from collections.abc import Mapping, Sequence
from typing import Any

from calib.files import PathLike
from calib.judge.boxes import Boxes
from calib.judge.gates import Figures
from calib.judge.scores import caption, class_name, costliest_classes, figure_rows, kept_in
from calib.quantize.side_by_side import Outcome
from calib.report.page import write_page
from calib.report.thumbnails import Thumbnail, thumbnail


def write_evaluation_report(
    path: PathLike,
    outcomes: Sequence[Outcome],
    model: str,
    command: str,
    ending: Figures,
    sensitivity: Sequence[Figures] = (),
    tuning: Figures | None = None,
) -> None:
    """`ending` holds `verdict` and `missed`, and `tuning` is `Tuning.to_dict()` with `has_table`."""
    results = [each.figures for each in outcomes]
    write_page(
        path,
        "evaluation.html",
        model=model,
        command=command,
        verdict=ending["verdict"],
        missed=ending["missed"],
        results=results,
        caption=caption(results),
        rows=(rows := list(figure_rows(results))),
        has_float_figures=any(row[1] for row in rows),
        classes=_scores_by(results, "per_class", "class", costliest_classes(results[0])),
        sizes=_scores_by(results, "per_size", "size", results[0].get("per_size", ())),
        galleries=[(each.figures["name"], _gallery(each)) for each in outcomes],
        float_layers=tuning["float_layers"] if tuning else _float_layers(outcomes),
        sensitivity=sensitivity,
        steps=_steps(tuning["steps"], tuning["has_table"]) if tuning else [],
    )


def _scores_by(
    results: Sequence[Figures], key: str, by: str, entries: Sequence[Figures]
) -> list[dict[str, Any]]:
    """Each class or size, with what every model scores on it."""
    scores = [{each[by]: each["int8"] for each in figures.get(key, ())} for figures in results]
    return [
        {**each, "name": each.get("size") or class_name(each), "scores": [own[each[by]] for own in scores]}
        for each in entries
    ]


def _gallery(outcome: Outcome) -> list[dict[str, Any]]:
    entries = []
    for change in outcome.changes:
        image = thumbnail(change.sample.load())
        boxes = [_rectangles(each, image, outcome.class_names) for each in change.boxes or () if image]
        entries.append({"name": change.sample.name, "text": change.text, "image": image, "boxes": boxes})
    return entries


def _rectangles(boxes: Boxes, image: Thumbnail, names: Mapping[int, str]) -> list[dict[str, Any]]:
    corners = (boxes.corners * (image.width, image.height, image.width, image.height)).round().astype(int)
    labels = (
        f"{names.get(n, f'class {n}')} {score:.2f}"
        for n, score in zip(boxes.classes, boxes.scores, strict=True)
    )
    return [
        {"x": left, "y": top, "width": max(1, right - left), "height": max(1, bottom - top), "label": label}
        for (left, top, right, bottom), label in zip(corners, labels, strict=True)
    ]


def _float_layers(outcomes: Sequence[Outcome]) -> list[dict[str, Any]]:
    return [
        {"layer": layer, "reason": reason + (f" ({each.figures['name']})" if len(outcomes) > 1 else "")}
        for each in outcomes
        for layer, reason in each.float_layers.items()
    ]


def _steps(steps: Sequence[Figures], has_table: bool) -> list[dict[str, Any]]:
    """A step's gain is measured from the last step that was kept, or else from the first one that is kept."""
    before = next((each["sqnr_db"] for each in steps if each["kept"]), steps[0]["sqnr_db"])
    rows = []
    for each in steps:
        gain = 0 if each["sqnr_db"] == before else each["sqnr_db"] - before
        rows.append({**each, "gain": gain, "kept_in": kept_in(each, has_table=has_table)})
        before = each["sqnr_db"] if each["kept"] else before
    return rows
