import json
import subprocess
import sys
import tempfile

import numpy as np
import onnx
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import calib
from calib import CalibError
from calib.graph.load import load_model
from calib.graph.ort_runner import OrtRunner
from calib.stats.checks import check
from calib.stats.counting import watcher
from calib.stats.counting.derivation import derivations_for
from calib.stats.histogram import Histogram
from calib.stats.methods.method import METHODS
from tests.support import gaussian, save_model

CNN = """g (float[{batch}, 3, 8, 8] x) => (float[{batch}, 5] y) {{
    padded = Pad(x, pads)
    conv = Conv(padded, w1)
    clip = Clip(conv, zero, six)
    deep = Conv<group = 16, pads = [1, 1, 1, 1]>(clip, w2)
    sum = Add(deep, clip)
    relu = Relu(sum)
    odd = Conv(relu, w3)
    joined = Concat<axis = 1>(relu, odd, odd)
    pool = MaxPool<kernel_shape = [2, 2], strides = [2, 2]>(joined)
    turned = Transpose<perm = [0, 2, 3, 1]>(pool)
    mixed = Reshape(turned, rows)
    flat = Reshape(mixed, features)
    y = Gemm(flat, w4)
}}"""


def cnn(folder, batch="N"):
    return save_model(
        folder / f"cnn-{batch}.onnx",
        CNN.format(batch=batch),
        pads=[0, 0, 1, 1, 0, 0, 1, 1],
        zero=np.float32(0),
        six=np.float32(6),
        rows=[-1, 26],
        features=[-1, 416],
        w1=gaussian(16, 3, 3, 3),
        w2=gaussian(16, 1, 3, 3),
        w3=gaussian(5, 16, 1, 1),
        w4=gaussian(416, 5),
    )


def plainly_counted(path, samples):
    model = load_model(path)
    runner = OrtRunner(model, model.activations)
    outputs = [runner({"x": sample[np.newaxis]}) for sample in samples]
    return {name: Histogram.of([each[name] for each in outputs]) for name in model.activations}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return cnn(tmp_path_factory.mktemp("cnn"))


@pytest.fixture
def samples():
    return gaussian(6, 3, 8, 8)


@settings(max_examples=15)
@given(seed=st.integers(0, 1000), spread=st.sampled_from([0, 1e-30, 0.01, 1, 1e6]))
def test_derived_and_blocked_histograms_are_those_of_the_tensors(model, seed, spread):
    samples = gaussian(3, 3, 8, 8, seed=seed) * np.float32(spread)
    assert calib.collect(model, samples).histograms == plainly_counted(model, samples)


def test_only_what_cannot_be_derived_is_counted(model):
    assert derivations_for(load_model(model)).measured == ("x", "conv", "deep", "sum", "odd", "pool", "y")


@pytest.mark.parametrize("method", METHODS)
def test_every_tensor_has_a_line_and_moved_data_keeps_its_scale(model, samples, method):
    table = calib.collect(model, samples).table(method)
    assert " ".join(table) == "x padded conv clip deep sum relu odd joined pool turned mixed flat y"
    assert table["joined"] == table["pool"] == table["turned"] == table["flat"]


def test_batch_size_order_threads_and_memory_do_not_change_the_table(model, samples):
    expected = calib.collect(model, samples, threads=1).table().to_bytes()
    for size in (1, 2, 3, 6):
        shuffled = np.random.default_rng(size).permutation(samples)
        stream = calib.BatchStream(np.split(shuffled, 6 // size), batch_size=size)
        assert calib.collect(model, stream, threads=size, memory=4000 * size).table().to_bytes() == expected


def test_resized_position_embeddings_can_be_counted_in_stages(tmp_path):
    text = """g (float[N, 1, H, W] x) => (float[N, 1, H, W] y) {
        a = Sin(x)  sizes = Shape(a)  positions = Resize(grid, , , sizes)  b = Add(a, positions)  y = Cos(b)
    }"""
    path, images = save_model(tmp_path / "vit.onnx", text, grid=gaussian(1, 1, 2, 2)), gaussian(3, 1, 4, 4)
    assert calib.collect(path, images, threads=1, memory=1).histograms == plainly_counted(path, images)


@pytest.mark.filterwarnings("ignore:Left out")
@pytest.mark.parametrize(
    ("there", "back"),
    [("SplitToSequence<axis=1>", "ConcatFromSequence<axis=1>"), ("Cast<to=16>", "Cast<to=1>")],
    ids=["sequence", "bfloat16"],
)
def test_no_stage_begins_while_a_value_that_is_not_an_array_is_needed(tmp_path, there, back):
    text = f"""g (float[N, 3, 4] x) => (float[N, 3, 4] y) {{
        a = Sin(x)  kept = {there}(a)  b = Cos(a)  c = Exp(b)  d = {back}(kept)  e = Add(c, d)  y = Tanh(e)
    }}"""
    path, samples = save_model(tmp_path / "m.onnx", text), gaussian(3, 3, 4)
    staged = calib.collect(path, samples, threads=1, memory=1)
    assert staged.histograms == calib.collect(path, samples).histograms


def test_large_weights_are_the_same_whether_shared_reordered_or_copied(tmp_path):
    text = (
        "g (float[N, 64, 8, 8] x) => (float[N, 8] y) { a = Conv(x, w1)  b = Flatten(a)  y = MatMul(b, w2) }"
    )
    path = save_model(tmp_path / "wide.onnx", text, w1=gaussian(64, 64, 3, 3), w2=gaussian(64 * 36, 8))
    images = gaussian(3, 64, 8, 8)
    assert calib.collect(path, images).histograms == plainly_counted(path, images)


def test_external_weights_that_are_in_use_stay_mapped(tmp_path):
    text = "g (float[N, 512] x) => (float[N, 512] y) { a = Mul(x, w)  y = ReduceSum<keepdims = 0>(a, axes) }"
    path = save_model(tmp_path / "m.onnx", text, w=gaussian(64, 1, 512), axes=np.int64([0]))
    samples = gaussian(3, 512)
    expected = calib.collect(path, samples).histograms
    onnx.save(onnx.load(path), path, save_as_external_data=True)
    model = load_model(path)
    in_use = model.values["w"].const_value.numpy()
    assert calib.collect(model, samples).histograms == expected
    assert np.array_equal(in_use, gaussian(64, 1, 512))


def test_it_works_without_a_temporary_folder(model, samples, monkeypatch, tmp_path):
    expected = calib.collect(model, samples).histograms
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "absent"))
    assert calib.collect(model, samples).histograms == expected


def test_a_float64_batch_is_cast(model, samples):
    assert (
        calib.collect(model, samples.astype(np.float64)).histograms
        == calib.collect(model, samples).histograms
    )


def test_four_samples_count_in_a_batch_of_eight_and_are_called_few(model, samples):
    statistics = calib.collect(model, calib.BatchStream(samples[:4], batch_size=8))
    assert (statistics.samples, statistics.histograms["y"].total) == (4, 20)
    assert check(statistics)[0].message.startswith("Only 4 samples")


def test_six_samples_count_once_in_a_model_fixed_at_four(tmp_path, model, samples):
    fixed, free = (calib.collect(each, samples) for each in (cnn(tmp_path, batch=4), model))
    assert fixed.samples == 6
    assert fixed.histograms["mixed"] == free.histograms["mixed"]
    assert fixed.histograms["y"].total == 30


def test_a_loader_may_reuse_its_buffer(model, samples):
    def loader(buffer):
        for sample in samples:
            buffer[0] = sample
            yield {"x": buffer}

    reused = calib.collect(model, loader(np.empty((1, 3, 8, 8), np.float32)))
    assert reused.histograms == calib.collect(model, samples).histograms


def test_work_is_split_to_fit_in_memory(tmp_path, monkeypatch):
    chain = " ".join(f"t{i + 1} = Sin(t{i})" for i in range(20))
    path = save_model(tmp_path / "m.onnx", f"g (float[N, K] t0) => (float[N, K] t20) {{ {chain} }}")
    largest = []
    run = OrtRunner._run

    def spy(*arguments):
        outputs = run(*arguments)
        largest.append(sum(array.nbytes for array in outputs))
        return outputs

    samples = [gaussian(1, 10), gaussian(1, 25_000)]
    whole = calib.collect(path, samples, threads=1)
    monkeypatch.setattr(OrtRunner, "_run", spy)
    for heaviest in (2**30, -1):
        monkeypatch.setattr(watcher, "_HEAVIEST_TO_OPTIMISE", heaviest)
        assert calib.collect(path, samples, threads=1, memory=500_000).histograms == whole.histograms
    assert max(largest) == 300_000


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.slow
def test_memory_does_not_grow_with_the_samples(tmp_path):
    path = save_model(tmp_path / "m.onnx", "g (float[N, 100000] x) => (float[N, 100000] y) { y = Sin(x) }")
    script = f"""
import calib, re, numpy as np
random = np.random.default_rng(0)
for count in (10, 1000):
    calib.collect({str(path)!r}, (random.random((1, 100000), np.float32) for _ in range(count)), threads=2)
    print(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1])
"""
    few, many = map(int, subprocess.check_output([sys.executable, "-c", script]).split())
    assert many - few < 30_000  # kB; keeping the inputs alone would take 400,000.


@pytest.mark.parametrize(
    ("batch", "message"),
    [
        (gaussian(2, 8, 8, 3), r"sample 0 has the shape 8x8x3, which does not fit the input 'x'"),
        (np.full((1, 3, 8, 8), np.nan), "sample 0 holds NaN"),
        (np.full((1, 3, 8, 8), 1e300), "do not fit the input"),
        (np.full((1, 3, 8, 8), "a"), "Give numbers"),
        ({"a": gaussian(1, 3), "b": gaussian(1, 3)}, "has nothing for the input 'x'"),
        (gaussian(0, 3, 8, 8), "has no samples"),
    ],
)
def test_bad_arrays_are_refused(model, batch, message):
    with pytest.raises(CalibError, match=message):
        calib.collect(model, [batch])


def test_an_error_in_the_users_generator_is_theirs_to_see(model, samples):
    def loader():
        yield samples
        raise KeyError("theirs")

    with pytest.raises(KeyError, match="theirs"):
        calib.collect(model, loader())


@pytest.mark.parametrize(
    ("name", "flags", "tensors"),
    [
        ("ultraface_RFB-320", ["--divide", 1, "--mean", 127, "--std", 128, "--quantize-head"], 164),
        ("yunet_n_dynamic", ["--preset", "raw", "--bgr", "--size", "160x192"], 116),
    ],
)
@pytest.mark.slow
def test_real_detectors(data, cli, tmp_path, name, flags, tensors):
    images, out = data / "coco128", tmp_path / "t"
    result = cli(
        "run",
        data / f"models/{name}.onnx",
        images,
        *flags,
        "--method",
        "entropy",
        "-o",
        out,
        "--format",
        "json",
    )
    assert {"samples": 128, "tensors": tensors}.items() <= json.loads(result.out).items()
    assert min(calib.Table.read(out).values()) > 0


@pytest.mark.slow
def test_resnet18_gives_one_table_on_any_number_of_threads(data, resnet18):
    stream = calib.BatchStream(data / "imagenet_calib", preprocess="imagenet", samples=12)
    one, three = (calib.collect(resnet18, stream, threads=threads).table() for threads in (1, 3))
    assert len(one) == 50
    assert one.to_bytes() == three.to_bytes()


def test_a_tuple_is_one_array_an_input_and_then_whatever_else_the_loader_gives(model, samples):
    assert calib.collect(model, [(samples,), [samples]]).samples == 12
    assert calib.collect(model, [(samples, samples * 9)]).halves == calib.collect(model, samples).halves


def test_data_that_no_input_takes_is_named(model, samples):
    with pytest.warns(calib.CalibWarning, match="Ignoring the data under 'w1'"):
        calib.collect(model, {"x": samples, "w1": samples})


def test_a_checkpoint_never_replaces_the_model(model, samples):
    with pytest.raises(CalibError, match="is also an input"):
        calib.collect(model, samples, checkpoint=model)


@pytest.mark.slow
def test_a_module_is_counted_from_its_loader():
    torch = pytest.importorskip("torch")
    pairs = torch.utils.data.TensorDataset(torch.from_numpy(gaussian(6, 4)), torch.arange(6))
    module = torch.nn.Sequential(torch.nn.Linear(4, 3), torch.nn.ReLU())
    assert calib.collect(module, torch.utils.data.DataLoader(pairs, batch_size=4), threads=1).samples == 6
