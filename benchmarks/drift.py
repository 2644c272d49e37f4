"""How often `calib diff` of two statistics files raises a false alarm, and how often it finds a real shift.

    python benchmarks/drift.py IMAGENET_IMAGES COCO_IMAGES YOLOV5N_320.onnx

Each image is counted once under each condition, and the statistics are kept in benchmarks/work. A trial then compares
the summaries of two random sets of different images. The classifier comes from datasets/fetch_models.py.
"""

import argparse
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
from harness import MODELS, WORK, print_table
from PIL import Image, ImageFilter

import calib
from calib.audit.drift import drift
from calib.stats.histogram import Histogram
from calib.stats.summaries import KEPT

Edit = Callable[[Image.Image], Image.Image]
EDITS: dict[str, Edit] = {
    "darkened to a fifth": lambda image: image.point(lambda level: round(level / 5)),
    "blurred by 2 pixels": lambda image: image.filter(ImageFilter.GaussianBlur(2)),
    "BGR": lambda image: Image.merge("RGB", image.split()[::-1]),
}


def counted(
    model: Path, name: str, files: list[Path], preprocess: calib.Preprocess, edit: Edit | None = None
) -> calib.Statistics:
    """Of as many files as keep their summaries. Edits are made to the files, so that no preprocessing betrays them."""
    path, files = WORK / "drift" / f"{model.stem} {name}.npz", files[:KEPT]
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        with TemporaryDirectory() as folder:
            for number, file in enumerate(files if edit else []):
                edit(Image.open(file).convert("RGB")).save(Path(folder, f"{number:03}.ppm"))
            calib.collect(model, calib.BatchStream(folder if edit else files, preprocess=preprocess)).write(
                path
            )
    return calib.Statistics.read(path)


def shuffled(folder: Path) -> list[Path]:
    return np.random.default_rng(0).permutation(sorted(folder.glob("*.[jJ][pP]*"))).tolist()


def subset(statistics: calib.Statistics, samples: int, random: np.random.Generator) -> calib.Statistics:
    """The rule reads only the summaries. The histograms, which merely describe what it finds, are left out."""
    whole = statistics.summaries
    rows = random.choice(len(whole.positions), samples, replace=False)
    part = replace(whole, positions=whole.positions[rows], levels=whole.levels[rows], tones=whole.tones[rows])
    blank = dict.fromkeys(statistics.halves[0], Histogram.of([1]))
    chosen = replace(statistics, halves=(blank, blank), summaries=part)
    vars(chosen)["histograms"] = blank
    return chosen


def rows(
    model: Path, own: Path, other: Path, preset: str, given: argparse.Namespace
) -> Iterator[tuple[object, ...]]:
    files, preprocess = shuffled(own), calib.Preprocess.preset(preset)
    base, rest = counted(model, "base", files, preprocess), files[KEPT:]
    conditions = {
        "the same": (rest, preprocess),
        **{name: (rest, preprocess, edit) for name, edit in EDITS.items()},
        "divided by 255 twice": (rest, replace(preprocess, divide=255 * 255)),
        "another data set": (shuffled(other), preprocess),
    }
    random = np.random.default_rng(0)
    for name, condition in conditions.items():
        statistics = counted(model, name, *condition)
        trials = given.trials * (4 if name == "the same" else 1)
        found = [
            drift(*(subset(each, given.samples, random) for each in (base, statistics)))
            for _ in range(trials)
        ]
        causes = Counter(each.cause for each in found if each.differs).most_common(3)
        named = ", ".join(f"{cause} {count}" for cause, count in causes)
        whole = drift(base, statistics)
        yield (
            model.stem,
            name,
            f"{sum(each.differs for each in found)} of {trials}",
            named,
            whole.cause or whole.kind,
        )


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("imagenet", type=Path)
    parser.add_argument("coco", type=Path)
    parser.add_argument("detector", type=Path)
    parser.add_argument("--samples", type=int, default=64, help="On each side of a trial.")
    parser.add_argument("--trials", type=int, default=100)
    given = parser.parse_args()
    titles = ("Model", "B's images", "Alarms", "Causes named", "On all the images")
    print_table(
        titles, rows(MODELS / "mobilenetv3_small.onnx", given.imagenet, given.coco, "imagenet", given)
    )
    print_table(titles, rows(given.detector, given.coco, given.imagenet, "yolo", given))


if __name__ == "__main__":
    main()
