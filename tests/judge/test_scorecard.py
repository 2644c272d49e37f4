"""Outputs whose length varies, and what a detector's figures are taken from."""

import numpy as np
import pytest

import calib
from tests.graphs import joined_detector, minmax, run, sqnr, weights
from tests.judge.painted import BLIND, FINE, detector, paint
from tests.support import gaussian, save_model


@pytest.mark.parametrize("lengths", [[1, 2, 3], [3, 2, 1]])
def test_the_task_does_not_depend_on_the_order_of_the_samples(tmp_path, lengths):
    text = "m (float[1,P,4] x) => (float[P,16] y) { a = MatMul (x, w)  y = Squeeze (a, zero) }"
    path = save_model(tmp_path / "m.onnx", text, w=weights(4, 16), zero=[0])
    data = [gaussian(1, length, 4, seed=seed) for seed, length in enumerate(lengths)]
    table = minmax(path, data)
    found = calib.evaluate(path, table, data).to_dict()
    assert (found["task"], found["samples"]) == ("positions", len(lengths))


def test_outputs_of_another_length_have_figures_and_a_word_on_how(tmp_path):
    text = """m (float[1,64,8] x) => (float[K,4] y) {
        a = MatMul (x, w)  rows = Squeeze (a, zero)  top = ReduceMax <axes = [1], keepdims = 0> (rows)
        keep = Greater (top, limit)  y = Compress <axis = 0> (rows, keep) }"""
    path = save_model(tmp_path / "m.onnx", text, w=gaussian(8, 4), zero=[0], limit=np.float32(3))
    x = gaussian(20, 64, 8)
    x[1::2] *= 0.01
    quantized = calib.export(path, minmax(path, x))
    result = calib.evaluate(path, quantized, x, p=2, task="none").to_dict()
    (found,) = result["outputs"]
    assert "another length" in result["verdict"]["evidence"]
    pairs = [[run(model, x=each[None])["y"] for model in (path, quantized)] for each in x]
    distances = [np.linalg.norm(a - b if a.shape == b.shape else np.vstack([a, b])) for a, b in pairs]
    assert any(not len(a) for a, _ in pairs)
    assert found["minkowski"] == pytest.approx(np.mean(distances), rel=1e-4)


def test_a_detector_may_find_nothing_in_its_first_samples(tmp_path):
    text = """m (float[1,3,8,8] x) => (float[K,6] y) {
        mean = GlobalAveragePool (x)  score = Conv (mean, w)  cell = Reshape (score, one_by_one)
        row = Concat <axis = 1> (box, cell, label)  flat = Reshape (score, one)
        keep = Greater (flat, limit)  y = Compress <axis = 0> (row, keep) }"""
    constants = {"box": np.float32([[1, 1, 6, 7]]), "label": np.float32([[2]]), "limit": np.float32(0.5)}
    w = np.full((1, 3, 1, 1), 1 / 3, "f")
    path = save_model(tmp_path / "m.onnx", text, w=w, one_by_one=[1, 1], one=[1], **constants)
    x = np.ones((23, 3, 8, 8), "f") * np.float32([0.1] * 20 + [0.9] * 3).reshape(-1, 1, 1, 1)
    found = calib.evaluate(path, calib.export(path, minmax(path, x)), x).to_dict()
    assert (found["layout"], found["samples"], found["detections_kept"]) == ("end-to-end", 23, 3)


@pytest.mark.slow
@pytest.mark.parametrize("end_to_end", [False, True])
def test_without_labels_the_float_detections_stand_in(tmp_path, end_to_end):
    paint(tmp_path)
    path, stream = (
        detector(tmp_path / "m.onnx", end_to_end),
        calib.BatchStream(tmp_path / "images", preprocess="unit"),
    )
    # Only the brightest five squares round to more than zero.
    half = calib.Table({**FINE, "cells": 1.6})
    tables = {"fine": FINE, "half": half, "blind": BLIND}
    bare, labelled = (
        calib.evaluate(path, tables, stream, labels=each) for each in (None, tmp_path / "labels")
    )
    scores = bare.to_frame().map_agreement.tolist()
    assert scores[0] == 1 > scores[1] > scores[2] == 0
    assert labelled.to_frame().map_int8.tolist() == pytest.approx(scores)
    assert bare.drop is None


@pytest.mark.slow
def test_a_detectors_sqnr_is_taken_before_the_head(tmp_path):
    path, x = joined_detector(tmp_path / "m.onnx"), gaussian(20, 3, 8, 8)
    quantized = calib.export(path, minmax(path, x)).to_proto()
    found = calib.evaluate(path, quantized, x).to_dict()
    assert found["sqnr_before_head"]
    assert found["sqnr_db"] != pytest.approx(found["outputs"][0]["sqnr_db"], abs=0.5)
    # Under other names, only the outputs can be compared.
    for node in quantized.graph.node:
        for names in (node.input, node.output):
            names[:] = [f"their_{name}" if name.startswith("raw_") else name for name in names]
    renamed = calib.evaluate(path, quantized, x).to_dict()
    fp32, int8 = (np.concatenate([run(each, x=one[None])["y"] for one in x]) for each in (path, quantized))
    assert (renamed["sqnr_before_head"], renamed["sqnr_db"]) == (
        False,
        pytest.approx(sqnr(fp32, int8), abs=0.01),
    )
