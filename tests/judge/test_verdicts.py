"""Models and labels that can fool a verdict."""

import json
import unicodedata
from dataclasses import dataclass

import numpy as np
import onnx
import pytest
from PIL import Image
from scipy.special import softmax

import calib
from calib.cli.score_summary import summary
from calib.judge import panel
from calib.judge.judge import Change, Check, Figure, Judge, Judgement, Limits
from calib.judge.kinds.classes import Reading
from tests.judge import coco, painted, zoo
from tests.support import gaussian, save_model


def kinds(result):
    return [each["kind"] for each in result.to_dict()["judges"]]


def noisy(amount):
    return lambda array, number: array + amount * gaussian(*array.shape, seed=number)


def constant(specimen):
    """The export in which the hidden layer is rounded to zero."""
    table = calib.collect(specimen.path, specimen.data).table("mse").with_ranges({"r": 1e6})
    return calib.export(specimen.path, table)


@pytest.mark.parametrize("are_probabilities", [False, True])
def test_a_temperature_softens_logits_and_probabilities_alike(are_probabilities):
    logits = 5 * gaussian(4, 10)
    rows = softmax(logits, axis=1) if are_probabilities else logits
    roots = Reading(-1, are_probabilities, is_known=True, is_sure=True).roots(rows, temperature=2)
    assert roots**2 == pytest.approx(softmax(logits / 2, axis=1), abs=1e-6)


def test_probabilities_that_underflow_are_no_list_of_boxes(tmp_path):
    text = """m (float[1,3,32,32] x) => (float[1,10] y) {
        f = Flatten (x)  p = MatMul (f, w)  z = Add (p, bias)  y = Softmax (z) }"""
    bias = np.float32([0, 0, 0, 0, -200, -200, 0, 0, 0, 0])
    model, images = (
        save_model(tmp_path / "m.onnx", text, w=gaussian(3072, 10) / 30, bias=bias),
        gaussian(20, 3, 32, 32),
    )
    assert kinds(calib.evaluate(model, calib.collect(model, images).table("mse"), images)) == ["classes"]


@pytest.mark.parametrize("count", [3, 8])
def test_a_regressor_is_judged_in_each_output_s_own_unit(tmp_path, count):
    units = np.float32([*[8] * (count - 1), 0.05])
    specimen = zoo.perceptron(tmp_path, zoo.centred(16, count) * units)
    assert specimen.evaluate("y", lambda y, _: y * (units > 1)).verdict.grade == "poor"
    assert specimen.evaluate().verdict.grade == "good"


def test_a_rare_label_that_is_lost_is_not_hidden_by_common_ones(tmp_path):
    text = "m (float[1,8] x) => (float[1,8] y) { p = MatMul (x, w)  z = Add (p, bias)  y = Sigmoid (z) }"
    bias, samples = np.float32([0] * 7 + [-4]), np.sign(gaussian(200, 8))
    samples[:, 7] = np.arange(200) < 3
    specimen = zoo.Specimen(
        save_model(tmp_path / "m.onnx", text, w=8 * np.eye(8, dtype=np.float32), bias=bias), samples
    )
    verdict = specimen.evaluate("y", lambda y, _: y * ([1] * 7 + [0])).verdict
    assert (verdict.grade, verdict.evidence.startswith("Label 7 of 'y'")) == ("poor", True)
    assert specimen.evaluate().verdict.grade == "good"


def test_an_offset_in_token_logits_is_no_signal(tmp_path):
    decoder = zoo.perceptron(tmp_path, gaussian(16, 1000), -100, shape=(12, 8))
    result = decoder.evaluate("y", noisy(1.5))
    assert result.to_dict()["outputs"][0]["sqnr_db"] > 30
    assert (result.verdict.grade, result.agreement < 0.8) == ("poor", True)


def test_many_good_outputs_do_not_hide_a_bad_one(tmp_path):
    copies = [f"present{number}" for number in range(20)]
    ending = "y = Identity (z) " + " ".join(f"{name} = Identity (r)" for name in copies)
    specimen = zoo.perceptron(tmp_path, gaussian(16, 50), ending=ending, outputs=", ".join([*copies, "y"]))
    result = specimen.evaluate("y", noisy(1), min_sqnr=25)
    assert (result.sqnr_db < 15, result.passed, result.verdict.grade) == (True, False, "poor")


@pytest.mark.parametrize(
    ("last", "bias", "ending"),
    [
        (gaussian(16, 1) * 0.3, 37, "Identity"),
        (gaussian(16, 4) * 6, [20, 30, 200, 100], "Identity"),
        (gaussian(16, 6) * 0.3, [6, 0, 0, 0, 0, 0], "Sigmoid"),
        (gaussian(16, 2) * 0.3, [3, 0], "Identity"),
    ],
    ids=["around 37", "a box", "many labels", "nearly all of one class"],
)
def test_a_model_that_ignores_its_input_is_poor(tmp_path, last, bias, ending):
    specimen = zoo.perceptron(tmp_path, last, bias, f"y = {ending} (z)")
    result = calib.evaluate(specimen.path, constant(specimen), specimen.data, min_cosine=0.9)
    assert (result.verdict.grade, result.passed) == ("poor", False)


def test_a_forecast_is_numbers_although_its_largest_value_moves(tmp_path):
    result = zoo.perceptron(tmp_path, gaussian(16, 1) * 0.3 + gaussian(16, 24) * 0.003).evaluate()
    assert (kinds(result), result.verdict.grade) == (["numbers"], "good")


def test_scores_that_are_joined_to_large_numbers_are_not_drowned(tmp_path):
    specimen = zoo.perceptron(tmp_path, gaussian(16, 7) * np.float32([200] * 4 + [0.1] * 3), shape=(20, 8))
    result = specimen.evaluate("y", lambda array, _: array * np.float32([1] * 4 + [0] * 3))
    assert result.verdict.grade == "poor"


@pytest.mark.parametrize(("width", "outputs"), [(250, "y"), (256, "y"), (250, "y, r"), (250, "r, y")])
def test_a_classifier_keeps_its_grade_whatever_its_width_and_other_outputs(tmp_path, width, outputs):
    specimen = zoo.perceptron(tmp_path, zoo.centred(16, width) * 2, outputs=outputs)
    good, poor = specimen.evaluate(), specimen.evaluate("y", noisy(3))
    assert "classes" in kinds(good)
    assert (good.verdict.grade, poor.verdict.grade) == ("good", "poor")


def test_nan_is_never_an_answer(tmp_path):
    specimen = zoo.perceptron(tmp_path, zoo.centred(16, 2), [9, 0], "y = Softmax (z)")
    result = specimen.evaluate("y", lambda array, _: array * np.nan, min_agreement=0.95)
    assert (result.verdict.grade, result.agreement, result.passed) == ("poor", 0, False)
    assert specimen.evaluate("y", lambda array, n: array * (np.nan if n == 7 else 1)).verdict.grade == "poor"


def test_flat_scores_whose_order_changes_are_not_good(tmp_path):
    specimen = zoo.perceptron(tmp_path, zoo.centred(16, 200) * 0.1, ending="y = Softmax (z)")

    def runner_up_wins(scores, _):
        order = np.argsort(-scores[0])[:2]
        scores[0, order] = scores[0, order[::-1]]
        return scores

    result = specimen.evaluate("y", runner_up_wins)
    assert (result.to_dict()["probability_shift"] < 0.001, result.verdict.grade) == (True, "poor")


def test_missing_the_rare_defects_is_not_good(tmp_path):
    text = "m (float[1,2] x) => (y) { z = MatMul (x, w)  y = Softmax (z) }"
    data = np.float32([[0, 1]] + [[1, 0]] * 59) + 0.05 * gaussian(60, 2)
    specimen = zoo.Specimen(save_model(tmp_path / "m.onnx", text, w=4 * np.eye(2, dtype="f")), data)
    assert specimen.evaluate().verdict.grade == "good"
    assert specimen.evaluate("y", lambda array, _: np.sort(array)[:, ::-1]).verdict.grade != "good"


def test_two_changes_in_thirteen_samples_decide_nothing(tmp_path):
    specimen = zoo.KINDS["probabilities"](tmp_path)
    specimen.data = specimen.data[:13]

    def swapped(array, number):
        order = np.argsort(-array[0])[:2]
        array[0, order] = array[0, order[::-1] if number < 2 else order]
        return array

    result = specimen.evaluate("y", swapped)
    assert (result.agreement, result.verdict.grade, result.verdict.is_sure) == (11 / 13, "fair", False)


def scores(change):
    def damage(array, number):
        array[:, 4:7] = change(array[:, 4:7], number)
        return array

    return damage


@pytest.fixture
def pictures(tmp_path):
    """A detector, on image files whose YOLO labels are beside them."""
    painted.paint(tmp_path, 24)
    stream = calib.BatchStream(tmp_path / "images", preprocess="unit")
    return zoo.Specimen(zoo.detector(tmp_path).path, stream)


@pytest.mark.slow
@pytest.mark.parametrize(
    "change",
    [lambda s, _: s * 0.2, lambda s, _: s * 0.7 + 0.3, lambda s, n: s * (0.2 if n % 12 < 5 else 1)],
    ids=["none", "a flood", "41% fewer"],
)
def test_a_detector_is_judged_at_its_confidence_where_map_sees_nothing(pictures, tmp_path, change):
    result = pictures.evaluate("y", scores(change), labels=tmp_path / "labels", max_drop=0.01)
    assert result.drop == pytest.approx(0)
    assert (result.verdict.grade, result.passed) == ("poor", False)


@pytest.mark.slow
def test_the_worst_samples_name_what_was_lost_invented_and_changed(pictures):
    damages = {
        "lost": lambda s, _: s * 0,
        "changed": lambda s, _: np.roll(s, 1, 1),
        "invented": lambda s, _: s + 0.3,
    }
    for fate, change in damages.items():
        (judgement,) = pictures.evaluate("y", scores(change)).outcomes[0].evaluation.judgements
        worst = judgement.changes[0]
        assert (len(judgement.changes), f"{fate}: class " in worst.text) == (12, True)
        assert {mark.fate for mark in worst.boxes} - {"kept"} == {fate}


@pytest.mark.parametrize("spoil", ["shuffled", "from 1", "sparse", "words"])
def test_class_labels_that_do_not_fit_are_set_aside_and_pass_no_gate(tmp_path, spoil):
    specimen = zoo.KINDS["classes"](tmp_path)
    right = answers_of(specimen)
    labels = {
        "shuffled": np.roll(right, 7).tolist(),
        "from 1": (right + 1).tolist(),
        "sparse": [*right[:3].tolist(), *[None] * (len(right) - 3)],
        "words": ["cat"] * len(right),
    }[spoil]
    with pytest.warns(calib.CalibWarning, match="labels are not used"):
        result = specimen.evaluate("y", noisy(6), labels=labels)
    assert (result.verdict.grade, result.drop) == ("poor", None)
    with pytest.raises(calib.CalibError, match="cannot be measured with these labels"):
        specimen.evaluate(labels=labels, max_drop=0.01)


def answers_of(specimen):
    weights = {
        each.name: onnx.numpy_helper.to_array(each) for each in onnx.load(specimen.path).graph.initializer
    }
    return (np.maximum(specimen.data @ weights["first"], 0) @ weights["last"]).argmax(1)


def test_labels_that_favour_the_quantized_model_do_not_raise_its_grade(tmp_path):
    specimen = zoo.KINDS["classes"](tmp_path)
    labels = answers_of(specimen)
    labels[::4] = (labels[::4] + 1) % 10
    result = specimen.evaluate("y", lambda array, n: array if n % 4 else np.roll(array, 1), labels=labels)
    assert (result.drop < 0, result.verdict.grade) == (True, "poor")


@pytest.mark.slow
@pytest.mark.parametrize(("samples", "grade"), [(60, "good"), (600, "poor")])
def test_a_labelled_drop_lowers_the_grade_only_on_enough_samples(tmp_path, samples, grade):
    """One sample in twenty is a near tie that flips, so that next to no probability moves."""
    text = "m (float[1,2] x) => (y) { z = MatMul (x, w)  y = Softmax (z) }"
    data = np.tile(np.float32([[1, 0.98], *[[1, 0], [0, 1]] * 9, [0, 1]]), (samples // 20, 1))
    specimen = zoo.Specimen(save_model(tmp_path / "m.onnx", text, w=4 * np.eye(2, dtype="f")), data)
    result = specimen.evaluate("y", lambda y, n: y if n % 20 else y[:, ::-1], labels=data.argmax(1))
    assert (result.drop, result.verdict.grade) == (pytest.approx(0.05), grade)


def test_box_labels_for_few_images_pass_no_gate(pictures, tmp_path):
    for each in sorted(tmp_path.glob("labels/*"))[2:]:
        each.unlink()
    with pytest.raises(calib.CalibError, match="labels for 2 of 24 images"):
        pictures.evaluate(labels=tmp_path / "labels", max_drop=0.05)


def dataset(folder, more=""):
    (folder / "data.yaml").write_text(f"train: images\nval: images\nnames: [red, green, blue]\n{more}")
    return calib.BatchStream(folder / "data.yaml", preprocess="unit")


def rewrite_labels(folder, change):
    for path in folder.glob("labels/*"):
        path.write_text(" ".join(f"{each:g}" for each in change(*np.loadtxt(path))))


@pytest.mark.parametrize("trouble", ["other classes", "an unknown layout"])
def test_labels_that_nobody_asked_for_stop_nothing(pictures, tmp_path, trouble):
    if trouble == "other classes":
        rewrite_labels(tmp_path, lambda label, *box: [label + 5, *box])
    else:
        zoo.convolution(tmp_path, gaussian(6, 3))
    with pytest.warns(calib.CalibWarning, match="labels are not used"):
        result = zoo.Specimen(pictures.path, dataset(tmp_path)).evaluate()
    assert (result.verdict.grade, result.drop) == ("good", None)


def test_keypoints_without_visibility_are_not_a_polygon(pictures, tmp_path):
    rewrite_labels(tmp_path, lambda label, x, y, *size: [label, x, y, *size, *[x + 0.01, y - 0.02] * 4])
    found = (
        zoo.Specimen(zoo.poser(tmp_path).path, dataset(tmp_path, "kpt_shape: [4, 2]")).evaluate().to_dict()
    )
    assert (found["map50_fp32"], found["keypoint_similarity"] > 0.99) == (1, True)


@pytest.mark.parametrize(("error", "map50"), [(0, 1), (np.pi / 2, 0)])
def test_rotated_boxes_overlap_as_such(pictures, tmp_path, error, map50):
    def corners(label, x, y, *_):
        cos, sin = np.cos(0.8 + error), np.sin(0.8 + error)
        turned = np.array([(-8, -1.5), (8, -1.5), (8, 1.5), (-8, 1.5)]) @ [[cos, sin], [-sin, cos]]
        return [label, *(turned / zoo.SIDE + (x, y)).ravel()]

    rewrite_labels(tmp_path, corners)
    path = zoo.detector(tmp_path, [[0, 0, 0]], 0.8, size=(16, 3)).path
    specimen = zoo.Specimen(zoo.stating(path, task="obb", names={0: "a", 1: "b", 2: "c"}), dataset(tmp_path))
    if map50:
        assert specimen.evaluate().to_dict()["map_fp32"] == 1
    else:
        with pytest.raises(calib.CalibError, match="nothing that is labelled"):
            specimen.evaluate(max_drop=0.01)


def answering(folder, inputs="", **outputs):
    """A model that gives these outputs whatever it sees."""
    nodes = " ".join(f"{name} = Add (zero, {name}_rows)" for name in outputs)
    text = f"""m (float[1,3,64,64] x{inputs}) => ({", ".join(outputs)}) {{
        c = Conv (x, w)  mean = ReduceMean <keepdims = 0> (c)  zero = Mul (mean, nought)  {nodes} }}"""
    rows = {f"{name}_rows": np.float32(each)[None] for name, each in outputs.items()}
    return save_model(folder / "m.onnx", text, w=np.ones((1, 3, 1, 1), "f"), nought=np.float32(0), **rows)


def queries(classes):
    """RT-DETR's rows: centre and size as fractions, score and class. The first finds the first painted square."""
    random = np.random.default_rng(0)
    rows = np.column_stack(
        [
            random.uniform(0.1, 0.9, (300, 2)),
            random.uniform(0.02, 0.2, (300, 2)),
            [0.01] * 300,
            random.choice(classes, 300),
        ]
    )
    rows[0] = [0.125, 0.125, 0.25, 0.25, 0.9, classes[0]]
    return rows


@pytest.mark.parametrize("classes", [[0, 2, 7], [0, 1]])
def test_rtdetrs_rows_have_centres_and_a_class(tmp_path, classes):
    painted.paint(tmp_path, 1)
    specimen = zoo.Specimen(answering(tmp_path, y=queries(classes)), dataset(tmp_path))
    assert specimen.evaluate().to_dict()["map_fp32"] == 1
    assert specimen.evaluate("y", lambda rows, _: rows + np.eye(6)[5]).agreement == 0


def test_rotated_boxes_after_nms_are_not_anchors(tmp_path):
    rows = np.vstack([[[20, 20, 14, 6, 0.9, 1, 0.6], [40, 30, 14, 6, 0.8, 0, 0.5]], np.zeros((298, 7))])
    found = zoo.Specimen(answering(tmp_path, y=rows), zoo.squares(3)).evaluate().to_dict()
    assert (found["detections_fp32"], found["angle_similarity"]) == (6, 1)


def test_a_box_with_no_area_is_kept_like_any_other(tmp_path):
    rows = np.vstack([[[20, 20, 20, 40, 0.9, 1], [4, 4, 30, 30, 0.8, 0]], np.zeros((98, 6))])
    assert zoo.Specimen(answering(tmp_path, y=rows), zoo.squares(3)).evaluate().agreement == 1


def test_detrs_ids_meet_labels_of_80_classes(tmp_path):
    painted.paint(tmp_path, 1)
    rewrite_labels(tmp_path, lambda _, *box: [16, *box])
    logits = np.tile(9 * np.eye(92)[91], (300, 1))
    logits[0] = 9 * np.eye(92)[18]  # A dog.
    path = answering(tmp_path, logits=logits + 0.1 * gaussian(300, 92), boxes=queries([0])[:, :4])
    assert zoo.Specimen(path, dataset(tmp_path)).evaluate().to_dict()["map_fp32"] == 1


def test_boxes_in_the_pixels_of_the_original(tmp_path):
    painted.paint(tmp_path, 1)
    outputs = {"labels": [0, 1], "boxes": [[0, 0, 32, 32], [50, 50, 90, 99]], "scores": [0.9, 0.01]}
    path = answering(tmp_path, ", int64[1,2] orig_target_sizes", **outputs)
    assert zoo.Specimen(path, dataset(tmp_path)).evaluate().to_dict()["map_fp32"] == 1


def test_coco_names_match_in_any_unicode_form(tmp_path):
    ((name, label, corners),) = painted.paint(tmp_path, 1)
    (tmp_path / "images" / name).rename(tmp_path / "images" / unicodedata.normalize("NFD", "café.png"))
    document = coco.document({"café.png": (128, 128)}, coco.entries(0, corners, [label]), [0, 1, 2])
    (tmp_path / "a.json").write_text(json.dumps(document))
    specimen = zoo.Specimen(
        zoo.detector(tmp_path).path, calib.BatchStream(tmp_path / "images", preprocess="unit")
    )
    assert specimen.evaluate(labels=tmp_path / "a.json").to_dict()["map_fp32"] == 1


def test_labels_lie_beside_the_target_of_a_linked_split(tmp_path):
    painted.paint(tmp_path / "store", 3)
    (project := tmp_path / "project").mkdir()
    (project / "val").symlink_to("../store/images")
    (project / "data.yaml").write_text("train: val\nval: val\n")
    specimen = zoo.Specimen(
        zoo.detector(tmp_path).path, calib.BatchStream(project / "data.yaml", preprocess="unit")
    )
    assert specimen.evaluate().to_dict()["map_fp32"] == 1


@pytest.mark.parametrize(
    ("gate", "message"),
    [
        ({"max_drop": 1}, "allows any loss"),
        ({"min_agreement": 0}, "above 0"),
        ({"min_cosine": 99}, "Give a fraction"),
        ({"min_sqnr": np.nan}, "decibels"),
        ({"max_drop": 0.01}, "no accuracy to measure"),
        ({"min_agreement": 0.9}, "nothing to measure"),
    ],
)
def test_a_gate_that_cannot_be_missed_or_measured_is_refused_before_the_quantized_model_runs(
    tmp_path, gate, message
):
    with pytest.raises(calib.CalibError, match=message):
        zoo.KINDS["numbers"](tmp_path).evaluate("y", lambda *_: pytest.fail("It ran."), **gate)


def test_a_sequence_is_compared_too(tmp_path):
    specimen = zoo.perceptron(tmp_path, gaussian(16, 4), ending="y = SplitToSequence <axis = 1> (z)")
    assert calib.evaluate(specimen.path, constant(specimen), specimen.data).verdict.grade == "poor"


def test_perplexity_comes_from_the_text(tmp_path):
    """Each token is followed by the next in the vocabulary, which the model gives a logit of 3."""
    text = "m (int64[1,9] ids) => (y) { e = Gather (words, ids)  y = MatMul (e, w) }"
    path = save_model(
        tmp_path / "m.onnx", text, words=np.eye(20, dtype="f"), w=3 * np.roll(np.eye(20, dtype="f"), 1, 1)
    )
    specimen = zoo.Specimen(path, np.arange(9) + np.arange(10)[:, None])
    found = specimen.evaluate("y", lambda logits, _: logits / 3).to_dict()
    assert [found["perplexity_fp32"], found["perplexity_int8"]] == pytest.approx(
        1 + 19 * np.exp([-3, -1]), rel=1e-3
    )
    assert (found["agreement"], found["verdict"]["grade"]) == (1, "poor")


def test_miou_comes_from_a_folder_of_masks(tmp_path):
    (tmp_path / "masks").mkdir()
    for name, label, ((left, top, right, bottom),) in painted.paint(tmp_path, 6):
        mask = np.zeros((128, 128), np.uint8)
        mask[top:bottom, left:right], mask[-1] = label + 1, 255
        Image.fromarray(mask).save(tmp_path / "masks" / name)
    stream = calib.BatchStream(tmp_path / "images", preprocess=calib.Preprocess(interpolation="nearest"))
    specimen = zoo.Specimen(zoo.KINDS["pixels"](tmp_path).path, stream)
    result = specimen.evaluate("y", lambda scores, _: scores[:, [0, 1, 3, 2]], labels=tmp_path / "masks")
    assert (result.to_dict()["miou_fp32"], result.drop) == (1, 0.5)
    assert result.outcomes[0].evaluation.judgements[0].changes[0].maps[0].shape == (64, 64)


def test_one_wrong_character_spoils_a_transcript(tmp_path):
    steps = np.random.default_rng(0).integers(1, 12, (40, 30)) * (np.arange(30) % 3 == 0)
    text = "m (float[1,30,12] x) => (y) { z = MatMul (x, w)  y = Softmax (z) }"
    specimen = zoo.Specimen(
        save_model(tmp_path / "m.onnx", text, w=9 * np.eye(12, dtype="f")), np.eye(12, dtype="f")[steps]
    )

    def blanked(scores, number):
        scores[0, 0] = scores[0, 1 if number % 4 == 0 else 0]
        return scores

    result = specimen.evaluate("y", blanked)
    assert (result.agreement, result.verdict.grade) == (0.75, "poor")


def test_an_fp16_model_is_graded_and_gated(tmp_path):
    specimen = zoo.KINDS["classes"](tmp_path)
    half = calib.tune(specimen.path, specimen.data, precision="fp16").model
    result = calib.evaluate(specimen.path, half, specimen.data, min_sqnr=40)
    assert (result.verdict.grade, result.passed) == ("good", True)
    assert not calib.evaluate(specimen.path, half, specimen.data, min_sqnr=120).passed


def test_a_new_kind_is_shown_everywhere_once_it_is_listed(tmp_path, monkeypatch):

    @dataclass
    class Tunes(Judge):
        outputs: tuple
        kind = "tunes"

        def energies(self, pair):
            return []

        def add(self, pair):
            return 1

        def change(self, pair):
            return Change(pair.sample, "A semitone flat")

        def judgement(self, detailed):
            return Judgement(
                [Check(0.2, Limits(0.01, 0.1), "It is off key.")], [Figure("pitch", "Pitch kept", 0.8)]
            )

    monkeypatch.setattr(panel, "KINDS", [lambda hearing: [Tunes(("y",))], *panel.KINDS])
    result = zoo.KINDS["numbers"](tmp_path).evaluate()
    calib.write_report(tmp_path / "r.html", result)
    assert (result.to_dict()["pitch"], result.verdict.grade) == (0.8, "poor")
    for text in ("\n".join(summary(result)), (tmp_path / "r.html").read_text(), result._repr_html_()):
        assert ("Pitch kept" in text, "off key" in text) == (True, True)
