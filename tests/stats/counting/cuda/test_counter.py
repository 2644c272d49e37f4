"""Calibration on a GPU gives the CPU's statistics."""

import logging
import subprocess

import numpy as np
import pytest
import torch
from PIL import Image

import calib
from calib.runtime.cuda.histogram import GpuHistogram
from calib.runtime.cuda.operators.registry import OPERATORS, Operator
from calib.stats.counting import gpu_decoding as decoding
from tests.stats.counting.test_bad_samples import check_skipping
from tests.support import gaussian, require, save_model

# Small whole weights make every sum exact on whole inputs, so both devices must get the very same values.
WEIGHTS = {"w": np.rint(gaussian(4, 3, 3, 3) * 2), "b": np.float32([1, -2, 3, 0]), "six": np.float32(6)}
NETWORK = """g (float[{batch},3,H,W] x) => (float[?] y) {{
    conv = Conv<pads=[1,1,1,1]>(x, w, b)  relu = Relu(conv)  pool = MaxPool<kernel_shape=[2,2]>(relu)
    sum = Add(pool, pool)  zero = Constant<value_float=0.0>()  clip = Clip(sum, zero, six)
    shape = Shape(x)  sizes = Cast<to=1>(shape)  most = ReduceMax<keepdims=0>(conv)
    flat = Constant<value_ints=[-1]>()  joined = Reshape(clip, flat)  y = Sub(joined, most) }}"""

pytestmark = pytest.mark.usefixtures("as_device_cuda")


def network(folder, batch="N"):
    return save_model(folder / "m.onnx", NETWORK.format(batch=batch), **WEIGHTS)


def whole_numbers(count):
    return np.rint(gaussian(count, 3, 6, 5) * 3)


def images(folder, sizes):
    (folder := folder / "images").mkdir()
    for index, size in enumerate(sizes):
        pixels = np.random.default_rng(index).integers(0, 256, (*size, 3), np.uint8)
        Image.fromarray(pixels).save(folder / f"{index:03}.ppm")
    return folder


def assert_same_on_both(model, data, **options):
    on_cpu, on_gpu = (
        calib.collect(model, data, device=each, threads=1, **options) for each in ("cpu", "cuda")
    )
    assert on_gpu.provenance.platforms[0].startswith("cuda")
    assert (on_gpu.samples, on_gpu.provenance.skipped) == (on_cpu.samples, on_cpu.provenance.skipped)
    pairs = zip(on_gpu.halves, on_cpu.halves, strict=True)
    assert [name for ours, right in pairs for name in ours | right if ours[name] != right[name]] == []
    for name, replay in on_cpu.replays.items():
        assert on_gpu.replays[name].span == replay.span
        np.testing.assert_array_equal(on_gpu.replays[name].counts, replay.counts)
    assert on_gpu.extremes == on_cpu.extremes
    for name, right in vars(on_cpu.summaries).items():
        if name != "tensors":
            # Tones are worked out in the input's own type, and the CPU sums a million levels in float32.
            rtol = {"tones": 1e-2, "levels": 2e-3}.get(name, 1e-5)
            np.testing.assert_allclose(getattr(on_gpu.summaries, name), right, rtol, 1e-5, err_msg=name)
    return on_gpu


@pytest.mark.parametrize("batch", ["N", 1, 4])
@pytest.mark.parametrize("batch_size", [None, 1, 4])
def test_any_batch_size_on_a_model_that_mixes_its_batch_axis(tmp_path, batch, batch_size):
    stream = calib.BatchStream([whole_numbers(22)], batch_size)
    assert assert_same_on_both(network(tmp_path, batch), stream).samples == 22


@pytest.mark.parametrize("batch", ["N", 2])
def test_images_of_varying_size_and_depth(tmp_path, batch):
    folder = images(tmp_path, [(6, 7), (6, 7), (9, 4), (3, 12), (6, 7), (5, 5), (8, 8)] * 3)
    (folder / "000.ppm").write_bytes(b"P6 7 6 51 " + bytes(range(42)) * 3)
    assert_same_on_both(network(tmp_path, batch), calib.BatchStream(folder, 2, preprocess="raw"))


def test_matching_tensorrt(tmp_path):
    stream = calib.BatchStream([whole_numbers(9) * np.arange(1, 10).reshape(-1, 1, 1, 1)], 3)
    assert assert_same_on_both(network(tmp_path), stream, match_tensorrt=True).replays


@pytest.mark.parametrize(
    ("declared", "options"),
    [
        ("float[N,3,4,5]", {"bgr": True, "mean": (0.1, 0.2, 0.3), "std": (0.7, 0.8, 0.9)}),
        ("float[2,4,5,3]", {"bgr": True, "mean": (0.1, 0.2, 0.3)}),
        ("float16[3,4,5]", {"std": (1, 2, 3)}),
        ("float[4,5,3]", {"std": (1, 2, 3)}),
        ("double[N,4,5]", {"mean": 0.5}),
        ("uint8[N,1,4,5]", {"divide": 1}),
    ],
)
def test_pixels_are_normalised_to_the_cpus_bits_in_any_layout(tmp_path, declared, options):
    text = f"g ({declared} x) => (float y) {{ c = Cast<to=1>(x)  y = ReduceMax<axes=[-1]>(c) }}"
    stream = calib.BatchStream(images(tmp_path, [(7, 9)] * 5), preprocess=calib.Preprocess(**options))
    assert_same_on_both(save_model(tmp_path / "m.onnx", text), stream)


def test_bad_images_are_skipped_or_refused_as_on_the_cpu(tmp_path):
    folder = images(tmp_path, [(4, 4)] * 5)
    (folder / "002.png").write_bytes(b"not an image")
    with pytest.warns(calib.CalibWarning, match="002.png"):
        assert_same_on_both(network(tmp_path), calib.BatchStream(folder, preprocess="raw", skip_bad=True))
    with pytest.raises(calib.CalibError, match=r"002\.png.*skip.bad"):
        calib.collect(network(tmp_path), calib.BatchStream(folder, preprocess="raw"), device="cuda")


def test_a_failure_ends_the_workers_even_while_its_traceback_is_held(tmp_path, monkeypatch):
    processes, start = [], subprocess.Popen
    monkeypatch.setattr(decoding, "_MIN_SAMPLES_FOR_WORKERS", 0)
    monkeypatch.setattr(
        subprocess, "Popen", lambda *a, **k: processes.append(start(*a, **k)) or processes[-1]
    )
    folder = images(tmp_path, [(4, 4)] * 5)
    (folder / "009.png").write_bytes(b"not an image")
    with pytest.raises(calib.CalibError, match=r"009\.png") as held:
        calib.collect(
            network(tmp_path), calib.BatchStream(folder, preprocess="raw"), device="cuda", threads=1
        )
    assert held.tb
    assert processes
    assert all(each.poll() is not None for each in processes)


def test_a_function_may_fill_the_same_array_for_every_image(tmp_path):
    planes = np.empty((3, 4, 4), np.float32)

    def fill(pixels):
        planes[:] = pixels.transpose(2, 0, 1)
        return planes

    assert_same_on_both(network(tmp_path), calib.BatchStream(images(tmp_path, [(4, 4)] * 9), preprocess=fill))


def test_a_clip_that_the_kernel_does_brings_an_infinity_within_float32(tmp_path):
    text = "g (float[N,2] x) => (float[N,2] y) { l = Log(x)  a = Add(l, l)  y = Clip(a, , one) }"
    assert_same_on_both(
        save_model(tmp_path / "m.onnx", text, one=np.float32(1)), [np.float32([[1, 1], [0, 1], [1, 1]])]
    )


def test_a_sample_that_the_model_cannot_take_is_named(tmp_path):
    model = save_model(
        tmp_path / "m.onnx", "g (float[1,N] x) => (float y) { y = MatMul(x, w) }", w=gaussian(4, 2)
    )
    with pytest.raises(calib.CalibError, match=r"a size that the model takes.*batch 1, sample 0"):
        calib.collect(model, [gaussian(8, 4), gaussian(1, 5)], device="cuda")


@pytest.fixture
def room_for(monkeypatch):
    """Memory runs out halfway through the graph, when some tensors are already counted."""

    def limit(passes):
        add = GpuHistogram.add

        def failing(self, values, **options):
            if values.shape[-2:] == (5, 4) and len(values) > passes:
                raise torch.cuda.OutOfMemoryError("CUDA out of memory.")
            return add(self, values, **options)

        monkeypatch.setattr(GpuHistogram, "add", failing)

    return limit


def test_the_batch_halves_when_memory_runs_out_and_nothing_counts_twice(tmp_path, room_for, caplog):
    room_for(3)
    assert_same_on_both(network(tmp_path), calib.BatchStream([whole_numbers(50)], 16))
    assert [record.message.split("now runs on ")[1].split(",")[0] for record in caplog.records] == [
        f"{size} samples at a time" for size in (8, 4, 2)
    ]


def test_no_room_for_one_pass_is_a_clear_error(tmp_path, room_for):
    room_for(0)
    with pytest.raises(calib.CalibError, match=r"does not fit.*cpu"):
        calib.collect(network(tmp_path), [whole_numbers(4)], device="cuda")


def test_memory_that_really_runs_out(cuda, tmp_path, caplog):
    if cuda.device.type != "cuda":
        pytest.skip("needs a GPU")
    text = "g (float[N,4] x) => (float y) { a = Neg(x)  wide = Tile(a, times)  y = Abs(wide) }"
    model = save_model(tmp_path / "m.onnx", text, times=np.int64([1, 2**19]))
    torch.cuda.empty_cache()
    allowed = torch.cuda.memory_reserved() + 300 * 2**20
    torch.cuda.set_per_process_memory_fraction(allowed / torch.cuda.mem_get_info()[1])
    try:
        assert_same_on_both(model, calib.BatchStream([gaussian(100, 4)], 64))  # 1 GiB of activations.
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    assert "ran out of memory" in caplog.text


def test_operators_on_the_cpu_get_one_notice_and_ragged_shapes_still_count_once(tmp_path, caplog):
    text = """g (float[N,3,6,5] x) => (float y) {
        a = Neg(x)  b = Hardmax(a)  c = Hardmax(x)  places = NonZero(x)  y = Cast<to=1>(places) }"""
    with caplog.at_level(logging.WARNING):
        assert_same_on_both(save_model(tmp_path / "m.onnx", text), [whole_numbers(24)])
    assert caplog.text.count("cannot run Hardmax, NonZero") == caplog.text.count("1 sample at a time") == 1


@pytest.mark.parametrize(
    ("op", "wrong"),
    [("Sub", lambda a, b: a + b), ("Conv", lambda x, w, b=None, **_: -torch.conv2d(x, w, padding=1))],
)
def test_a_node_that_disagrees_is_counted_as_the_cpu_computes_it(tmp_path, monkeypatch, caplog, op, wrong):
    monkeypatch.setitem(OPERATORS, op, Operator(wrong))
    assert_same_on_both(network(tmp_path), [whole_numbers(4)])
    assert f"from {op} node" in caplog.text


@pytest.mark.parametrize(("memory", "deepest"), [(None, 32), (20_000, 8), (1, 1)])
def test_the_batch_fits_the_memory_allowed(tmp_path, monkeypatch, memory, deepest):
    depths, add = set(), GpuHistogram.add
    monkeypatch.setattr(GpuHistogram, "add", lambda self, x, **k: depths.add(len(x)) or add(self, x, **k))
    model = save_model(tmp_path / "m.onnx", "g (float[N,3,6,5] x) => (float y) { a = Neg(x)  y = Abs(a) }")
    calib.collect(model, [whole_numbers(64)], device="cuda", memory=memory)
    assert max(depths) == deepest


@pytest.mark.parametrize("batch", ["N", 4])
def test_a_sample_that_the_model_fails_on_is_skipped_and_leaves_no_count(tmp_path, batch):
    check_skipping(tmp_path, batch, device="cuda")


def test_a_dask_worker_keeps_to_the_batch_size(tmp_path, monkeypatch):
    distributed = require("distributed")
    depths, add = set(), GpuHistogram.add
    monkeypatch.setattr(GpuHistogram, "add", lambda self, x, **k: depths.add(len(x)) or add(self, x, **k))
    model = save_model(tmp_path / "m.onnx", "g (float[N,3,6,5] x) => (float y) { y = Neg(x) }")
    options = {"n_workers": 1, "threads_per_worker": 1, "dashboard_address": "127.0.0.1:0"}
    with distributed.LocalCluster(processes=False, host="127.0.0.1", protocol="tcp", **options) as cluster:
        stream = calib.BatchStream([whole_numbers(16)], 2)
        calib.collect(model, stream, device="cuda", scheduler=cluster.scheduler_address)
    assert max(depths) == 2
