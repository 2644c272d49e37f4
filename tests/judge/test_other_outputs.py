"""Outputs whose type or shape suggests another kind than theirs. Healthy ones are good, and ruined ones are not."""

import numpy as np
import pytest

import calib
from tests.judge import zoo
from tests.support import gaussian, save_model


def graded(result):
    return [each["kind"] for each in result.to_dict()["judges"]], result.verdict.grade


def noisy(amount):
    return lambda array, number: array + amount * gaussian(*array.shape, seed=number)


def mapper(folder, channels, ending, bias=0.0, gain=1.0, **weights):
    """A map of half the input's size."""
    text = f"m (float[1,3,32,32] x) => (y) {{ z = Conv <strides = [2, 2]> (x, w, b)  {ending} }}"
    w, b = gaussian(channels, 3, 2, 2) * gain / 12**0.5, np.full(channels, bias, "f")
    return zoo.Specimen(save_model(folder / "m.onnx", text, w=w, b=b, **weights), gaussian(40, 3, 32, 32))


@pytest.mark.parametrize("to", [2, 5], ids=["uint8", "int16"])
def test_a_quantity_that_is_cast_to_integers_is_numbers(tmp_path, to):
    ending = f"s = Sigmoid (z)  m = Mul (s, top)  y = Cast <to = {to}> (m)"
    specimen = mapper(tmp_path, 1, ending, top=np.float32(255))
    assert graded(specimen.evaluate()) == (["numbers"], "good")
    assert specimen.evaluate("y", lambda array, _: array // 2).verdict.grade == "poor"


@pytest.mark.parametrize(
    ("channels", "pick"), [(1, "Greater (z, zero)"), (6, "ArgMax <axis = 1> (z)")], ids=["mask", "classes"]
)
def test_labels_that_are_cast_to_floats_are_labels(tmp_path, channels, pick):
    specimen = mapper(tmp_path, channels, f"p = {pick}  y = Cast <to = 1> (p)", zero=np.float32(0))
    assert graded(specimen.evaluate()) == (["exact values"], "good")
    assert specimen.evaluate("y", lambda array, _: array[..., ::-1]).verdict.grade == "poor"


def test_the_runners_up_of_a_top_k_may_trade_places(tmp_path):
    ending = "best, y = TopK (z, k)"
    specimen = zoo.perceptron(tmp_path, 3 * zoo.centred(16, 50), ending=ending, k=np.int64([5]))
    grades = {
        (0, 2, 1, 4, 3): "good",
        (1, 0, 2, 3, 4): "poor",
        (0, 0, 0, 0, 0): "poor",
    }
    for order, grade in grades.items():
        assert specimen.evaluate("y", lambda array, _, order=order: array[:, order]).verdict.grade == grade


def test_one_changed_label_among_few_condemns_nothing(tmp_path):
    specimen = zoo.perceptron(tmp_path, zoo.centred(16, 2), [0, 9], "y = ArgMax <axis = 1> (z)")
    specimen.data = specimen.data[:32]
    verdict = specimen.evaluate("y", lambda array, number: array - (number == 3)).verdict
    assert (verdict.grade, verdict.is_sure) == ("fair", False)


def test_class_indices_count_in_no_cosine(tmp_path):
    ending = "y = ArgMax <axis = 1> (z)"
    specimen = zoo.perceptron(tmp_path, 3 * zoo.centred(16, 50), ending=ending, outputs="y, z")
    result = specimen.evaluate(
        "y", lambda array, number: array if number % 30 else array + 49, min_cosine=0.99
    )
    assert (result.to_dict()["outputs"][0]["cosine"] < 0.99, result.passed) == (True, True)


def test_a_few_numbers_cannot_show_a_little_noise(tmp_path):
    specimen = zoo.perceptron(tmp_path, gaussian(16, 1))
    for count, grade in ((4, "fair"), (60, "poor")):
        specimen.data = gaussian(count, 8, seed=2)
        assert specimen.evaluate("y", lambda array, _: array * 0.9 - 0.3).verdict.grade == grade


def test_a_yes_or_no_may_have_more_noise_than_a_quantity(tmp_path):
    specimen = mapper(tmp_path, 1, "y = Sigmoid (z)", bias=-8, gain=8)
    result = specimen.evaluate("y", noisy(0.03))
    assert (result.sqnr_db < 23, result.verdict.grade) == (True, "good")
    assert specimen.evaluate("y", lambda array, number: array * (number % 5 > 0)).verdict.grade == "poor"


@pytest.mark.parametrize("ending", ["y = Sigmoid (z)", "s = Softplus (z)  y = Squeeze (s, one)"])
def test_a_small_map_holds_neither_boxes_nor_classes(tmp_path, ending):
    assert graded(mapper(tmp_path, 1, ending, one=np.int64([1])).evaluate()) == (["numbers"], "good")


def test_a_forecast_in_fractions_holds_no_detections(tmp_path):
    specimen = zoo.perceptron(tmp_path, gaussian(16, 6) * 0.3, ending="y = Sigmoid (z)", shape=(24, 8))
    assert graded(specimen.evaluate()) == (["numbers"], "good")


def test_the_level_ground_of_heat_maps_has_no_answers_to_change(tmp_path):
    ending = "p = Relu (z)  g = Mul (z, little)  y = Add (p, g)"
    specimen = mapper(tmp_path, 17, ending, bias=-2.5, little=np.float32(1e-5))
    result = specimen.evaluate("y", noisy(1e-4))
    assert graded(result) == (["numbers"], "good")


@pytest.mark.parametrize(
    "make",
    [
        lambda folder: zoo.perceptron(folder, 8 * zoo.centred(16, 3)),
        lambda folder: mapper(folder, 2, "y = Identity (z)", gain=5),
    ],
    ids=["angles", "flow"],
)
def test_what_only_looks_like_logits_must_keep_its_level(tmp_path, make):
    specimen = make(tmp_path)
    assert specimen.evaluate().verdict.grade == "good"
    assert specimen.evaluate("y", lambda array, _: array + 15).verdict.grade == "poor"


def test_queries_that_see_nothing_are_not_a_detectors_noise(tmp_path):
    """The model picks the three squares and three empty cells, and which ones is chance."""
    text = """m (float[1,3,64,64] x) => (boxes, scores) {
        cells = AveragePool <kernel_shape = [16, 16], strides = [16, 16]> (x)  c = Conv (cells, w)
        flat = Reshape (c, shape)  rows = Transpose (flat)  best = ReduceMax <axes = [1], keepdims = 0> (rows)
        top, picks = TopK (best, k)  queries = Gather (rows, picks)  s = MatMul (queries, eye)
        scores = Unsqueeze (s, zero)  b = Gather (corners, picks)  boxes = Unsqueeze (b, zero) }"""
    eye, centres = np.eye(3, dtype="f"), zoo.CENTRES[0].T
    weights = {"w": 0.95 * eye[..., None, None], "eye": eye, "corners": np.hstack([centres - 8, centres + 8])}
    path = save_model(tmp_path / "m.onnx", text, shape=[3, 16], k=[6], zero=[0], **weights)
    result = zoo.Specimen(path, zoo.squares()).evaluate(min_sqnr=25)
    assert (graded(result), result.passed) == ((["detections"], "good"), True)
    assert min(each["sqnr_db"] for each in result.to_dict()["outputs"]) < 25


def test_a_regressor_is_not_told_how_to_decode_detections(tmp_path):
    (outcome,) = zoo.perceptron(tmp_path, gaussian(16, 1)).evaluate().outcomes
    assert not outcome.evaluation.notes


def test_the_float_layers_of_a_cache_are_fp16_and_one_with_no_others_is_poor(tmp_path):
    specimen = zoo.perceptron(tmp_path, gaussian(16, 1))
    with pytest.warns(calib.CalibWarning):
        result = calib.evaluate(specimen.path, calib.Table({"x": 0.03}), specimen.data)
    found = result.to_dict()
    assert (found["precision"], found["layers_fp16"], result.verdict.grade) == ("int8", 2, "poor")
