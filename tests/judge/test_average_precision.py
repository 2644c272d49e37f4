import numpy as np
import pytest

from calib.judge.detection.average_precision import SIZES, AveragePrecision, GroundTruth
from calib.judge.detection.boxes import Boxes, candidates, from_centres, suppress
from calib.judge.detection.labels import read_labels
from calib.judge.intervals import bootstrap_interval
from tests.judge import coco
from tests.support import require


@pytest.fixture(scope="module")
def scenes(data):
    """Real labels, some of them made crowds, and detections that stray from them."""
    random, founds, truths = np.random.default_rng(0), [], []
    for path in sorted((data / "coco128/labels").glob("*.txt")):
        boxes = read_labels(path).moved(np.array([480, 360]), np.zeros(2))
        near = boxes[random.integers(0, len(boxes) or 1, len(boxes) * 3 // 2)]
        sizes = np.tile(near.corners[:, 2:] - near.corners[:, :2], 2)
        classes = np.where(random.random(len(near)) < 0.1, random.integers(0, 80, len(near)), near.classes)
        scores = np.sort(random.random(len(near)).round(2))[::-1]
        founds.append(Boxes(near.corners + sizes * random.normal(0, 0.07, sizes.shape), classes, scores))
        truths.append(GroundTruth(boxes, 0.7 * boxes.areas, random.random(len(boxes)) < 0.1))
    return founds, truths


def test_every_class_and_size_matches_pycocotools(scenes):
    wanted, listed = [], []
    for image, (found, truth) in enumerate(zip(*scenes, strict=True)):
        listed += coco.entries(image, found.corners, found.classes, score=found.scores)
        wanted += coco.entries(
            image, truth.boxes.corners, truth.boxes.classes, area=truth.areas, iscrowd=truth.crowds
        )
    theirs = coco.judged(coco.document({str(n): (480, 360) for n in range(128)}, wanted, range(80)), listed)
    ours = AveragePrecision(*scenes)
    assert len(wanted) == 929
    assert 0.1 < theirs.stats[0] < 0.6
    by_class = theirs.eval["precision"][:, :, ours.classes, 0, -1].mean(1).T
    np.testing.assert_allclose(ours.table(), by_class, atol=1e-9)
    means = [
        each.table().mean() for each in (ours, *(AveragePrecision(*scenes, size) for size in SIZES.values()))
    ]
    assert means == pytest.approx(theirs.stats[[0, 3, 4, 5]], abs=1e-9)


def test_an_image_drawn_twice_counts_as_two(scenes):
    random = np.random.default_rng(1)
    # Without ties, whose order the copies would change.
    founds = [
        Boxes(each.corners, each.classes, np.sort(random.random(len(each)))[::-1]) for each in scenes[0]
    ]
    draws = random.multinomial(len(founds), np.full(len(founds), 1 / len(founds)))
    copies = [[each[n] for n in np.repeat(np.arange(len(draws)), draws)] for each in (founds, scenes[1])]
    np.testing.assert_allclose(
        AveragePrecision(founds, scenes[1]).table(draws), AveragePrecision(*copies).table()
    )


def test_the_bootstrap_gives_a_mean_its_textbook_interval():
    values = np.random.default_rng(0).normal(3, 2, 400)
    reach = 1.96 * values.std() / 20
    interval = bootstrap_interval(lambda draws: draws @ values / 400, 400)
    assert interval == pytest.approx((values.mean() - reach, values.mean() + reach), abs=0.03)


def test_nms_keeps_what_opencvs_does():
    cv2 = require("cv2", "opencv-python-headless")
    random = np.random.default_rng(0)
    corners = from_centres(random.uniform(40, 100, (400, 4)))
    found = candidates(corners, random.random((400, 3)).astype("f"), 0.2)
    rectangles = np.hstack([found.corners[:, :2], found.corners[:, 2:] - found.corners[:, :2]])
    kept = cv2.dnn.NMSBoxesBatched(rectangles, found.scores, found.classes.astype("i"), 0, 0.7)
    assert 100 < len(kept) < len(found) / 2
    for most in (100, 2000):
        assert suppress(found, 0.7, most).scores.tolist() == found.scores[kept][:most].tolist()
