"""`calib run --float-model` and `--nvinfer`."""

import numpy as np
import pytest

import calib
from calib.graph.load import load_model
from tests.graphs import residual_net, run, sqnr, weights
from tests.quantize.ruinous import hopeless
from tests.support import gaussian, save_model
from tests.trt.qdq_models import FP8, convolution

pytestmark = pytest.mark.filterwarnings("ignore::calib.CalibWarning")


@pytest.fixture
def convert(cli, images, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    np.save("x.npy", images)
    return lambda *more: cli("run", "q.onnx", "x.npy", "-o", "f.cache", "--float-model", "f.onnx", *more)


@pytest.mark.slow
def test_a_tuned_model_keeps_its_gain_as_a_float_model_and_a_cache(convert, images):
    model = residual_net("m.onnx", gains=np.float32([40, 1, 0.1, 1, 9, 1, 1, 0.3]))
    calib.tune(model, images, export="q.onnx", max_float=0)
    assert convert("--max-float", 0).code == 0

    assert not load_model("f.onnx").has_qdq
    assert calib.lint("f.cache", model="f.onnx") == ()
    table = calib.Table.read("f.cache")
    assert all(table[name] == scale for name, scale in calib.Table.read("q.onnx").items())
    unseen = gaussian(60, 3, 8, 8, seed=3)
    assert sqnr(run(model, x=unseen)["logits"], run("f.onnx", x=unseen)["logits"]) > 30
    statistics = calib.collect(model, images)
    plain = calib.evaluate(model, [statistics.table(each) for each in ("entropy", "minmax", "mse")], unseen)
    assert (
        calib.evaluate(model, table, unseen, float_model="f.onnx").sqnr_db
        > plain.to_frame().sqnr_db.max() + 2
    )


@pytest.mark.slow
def test_a_layer_that_was_left_in_float_stays_there(convert, net, table):
    calib.export(net, table, "q.onnx", exclude="second")
    assert "'second' get no scale" in convert("--max-float", 0).err
    assert table.keys() - calib.Table.read("f.cache").keys() == {"a"}


@pytest.mark.slow
def test_nvinfer_is_told_of_the_layers_that_the_search_leaves_in_float(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    gains = np.float32([400, *[1] * 7])[:, None, None]
    text = """m (float[1,1,28,28] x) => (y) { [stem] a = Conv (x, w0)  [wide] b = Conv (a, w1)
        [loud] c = Conv (b, up)  [reader] y = Conv (c, down) }"""
    parameters = {
        "w0": weights(8, 1, 3, 3),
        "w1": weights(8, 8, 3, 3),
        "up": weights(8, 8, 1, 1) * gains[..., None],
    }
    save_model("m.onnx", text, down=weights(8, 8, 1, 1, seed=1) / gains, **parameters)
    flags = "--preset", "unit", "--interpolation", "nearest", "--samples", 32, "--task", "none"
    outcome = cli("run", "m.onnx", calib.demo().images, *flags, "--nvinfer", "n.txt")
    assert (outcome.code, "FP16" in outcome.out) == (0, True)
    config = (tmp_path / "n.txt").read_text()
    assert "network-mode=3\n" in config
    assert "layer-device-precision=loud:fp16:gpu;reader:fp16:gpu\n" in config


@pytest.mark.slow
def test_a_refused_table_takes_its_float_model_with_it(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model, samples = hopeless("m.onnx")
    np.save("x.npy", x := samples(48, 1))
    calib.export(model, calib.collect(model, x).table("minmax"), "q.onnx")
    assert cli("run", "q.onnx", "x.npy", "-o", "f.cache", "--float-model", "f.onnx").code == 1
    assert not list(tmp_path.glob("f.*"))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"stored": FP8}, "is in FP8, and a cache is for INT8"),
        ({"grids": {"x": (0.1, np.int8(5))}}, "a cache cannot hold 'x'. Its zero point is not zero"),
        ({"grids": {"x": (np.ones(3), np.zeros(3, np.int8), 1)}}, "one INT8 scale for each activation"),
    ],
)
def test_what_a_cache_cannot_hold_is_refused(convert, tmp_path, options, message):
    convolution("q.onnx", channels=3, **options)
    assert message in convert().err
    assert not list(tmp_path.glob("f.*"))


def test_no_input_is_replaced_and_a_float_model_is_refused(convert):
    residual_net("q.onnx")
    assert "is a float model already" in convert().err
    assert "overwritten" in convert("--float-model", "q.onnx").err


@pytest.mark.slow
@pytest.mark.parametrize("flags", ["--preset unit", "--mean 0.5 --std 0.25 --divide 255 --resize letterbox"])
def test_the_nvinfer_lines_read_back_as_the_same_preprocessing(cli, tmp_path, flags):
    demo, config = calib.demo(), tmp_path / "nvinfer.txt"
    common = "run", demo.model, demo.images, "--samples", 16, "--method", "minmax", "-o"
    written = cli(
        *common, tmp_path / "a.cache", *flags.split(), "--interpolation", "nearest", "--nvinfer", config
    )
    assert written.code == 0, written.err
    assert f"int8-calib-file={tmp_path / 'a.cache'}\n" in config.read_text()
    assert cli(*common, tmp_path / "b.cache", "--preprocess", config).code == 0
    first, second = (dict(calib.Table.read(tmp_path / name)) for name in ("a.cache", "b.cache"))
    assert first == pytest.approx(second, rel=1e-5)


def test_preprocessing_that_nvinfer_lacks_is_refused_before_the_run(cli, net, tmp_path):
    words = "--preset", "imagenet", "-o", tmp_path / "a.cache", "--nvinfer", tmp_path / "n.txt"
    assert "nvinfer cannot reproduce" in cli("run", net, calib.demo().images, *words).err
    assert not list(tmp_path.iterdir())


def test_nvinfer_replaces_its_own_lines_but_never_a_whole_config(cli, tmp_path):
    demo, config = calib.demo(), tmp_path / "nvinfer.txt"
    flags = (
        "--preset",
        "unit",
        "--interpolation",
        "nearest",
        "--samples",
        4,
        "--method",
        "minmax",
        "--nvinfer",
        config,
    )
    words = "run", demo.model, demo.images, "-o", tmp_path / "a.cache", *flags
    assert [cli(*words).code for _ in range(2)] == [0, 0]
    config.write_text(text := "[property]\nonnx-file=m.onnx\n")
    assert "overwritten" in cli(*words).err
    assert config.read_text() == text
