"""The parser here is TensorRT-RTX's, which is real, but belongs to no version that takes a table."""

import shlex

import numpy as np
import pytest

import calib
from calib.graph.load import load_model
from calib.quantize.parser_lines import requirements_of, with_parser_lines
from calib.runtime.tensorrt.network import network_layers_to_pin, parsed
from tests.support import gaussian, save_model

SCALES = {"x": 1, "a": 2, "r": 3, "flat": 3, "y": 4}


@pytest.fixture
def model(tmp_path):
    text = """g (float[1, 4, 8] x) => (float[1, 4, 4] y, float[1, 24] flat) {
        [first] a = Conv(x, w)  r = Relu(a)  [second] y = Conv(r, w)  flat = Flatten(r)
    }"""
    return save_model(tmp_path / "m.onnx", text, w=gaussian(4, 4, 3))


def convolutions_with_lines(rtx, model, scales):
    """The completed table, and the scales on both sides of each convolution in the parser's network."""
    with parsed(rtx, model, "m") as (_, network):
        table = with_parser_lines(calib.Table(scales), network)
        layers = [
            each
            for each in map(network.get_layer, range(network.num_layers))
            if each.type.name == "CONVOLUTION"
        ]
        return table, [
            (table.get(each.get_input(0).name), table.get(each.get_output(0).name)) for each in layers
        ]


def test_a_conv1d_gets_the_scales_of_the_values_that_it_reads_and_writes(rtx, model):
    table, sides = convolutions_with_lines(rtx, model, SCALES)
    assert (sides, len(table)) == ([(1, 2), (3, 4)], len(SCALES) + 4)
    assert {finding.rule for finding in calib.lint(table, model=model)} == {"builder-made"}


def test_an_excluded_tensor_stays_without_a_line(rtx, model):
    table, sides = convolutions_with_lines(rtx, model, {"x": 1, "a": 2, "flat": 3})
    assert (sides, len(table)) == ([(1, 2), (None, None)], 5)


def test_without_its_own_parser_a_table_gets_no_line_and_the_layers_are_named(rtx, model, cli, tmp_path):
    np.save(tmp_path / "x.npy", gaussian(8, 4, 8))
    outcome = cli("run", model, tmp_path / "x.npy", "-o", table := tmp_path / "m.cache")
    assert "has 2 1-D convolutions" in outcome.err
    assert calib.Table.read(table).keys() == SCALES.keys()
    findings = calib.lint(table, model=model)
    assert [(each.rule, each.tensor) for each in findings] == [
        ("parser-tensors", name) for name in ("first", "second")
    ]
    assert "2 1-D convolutions needs `calib build`" in requirements_of(
        calib.Table.read(table), load_model(model)
    )


def test_trtexec_gets_a_qdq_model_in_place_of_a_table_that_lacks_the_lines(install, model, cli, tmp_path):
    install()
    calib.Table(dict.fromkeys(SCALES, 0.05)).write(table := tmp_path / "m.cache")
    words = "build", model, table, "-o", tmp_path / "e", "--print-command", "--trt-version", "8.6", "--fp16"
    preparation, line = cli(*words).out.splitlines()[-1].split(" && ")
    assert cli(*shlex.split(preparation)[1:]).code == 0
    assert (f"--onnx={tmp_path}/e.onnx" in line, "--int8 --fp16" in line, "--calib" in line) == (
        True,
        True,
        False,
    )
    findings = calib.lint(tmp_path / "e.onnx", trt_version="8.6")
    assert not {"float-layer", "unsupported"} & {each.rule for each in findings}
    assert "around 'first', 'second'" in cli(*words, "--useDLA", 0).err


def test_a_parsed_network_shows_which_layers_a_table_leaves_in_float(rtx, net, table):
    with parsed(rtx, net, "net") as (_, network):
        assert network_layers_to_pin(network, table) == []
        assert network_layers_to_pin(network, table.keys() - {"a"}) == ["second"]
