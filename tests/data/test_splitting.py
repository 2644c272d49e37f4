"""What a sample is, in a file, a folder, memory and an iterable."""

import pickle
import tracemalloc
import zipfile

import numpy as np
import pytest

import calib
from calib import BatchStream, CalibError
from calib.graph.load import load_model
from calib.runtime.tensorrt.batches import full_batches
from tests.support import gaussian, save_model

POOLED = "g (float[{0},4] x) => (float[1,4] y) {{ r = Relu(x)  y = ReduceMean<axes=[0]>(r) }}"
CENTRED = "g (float[N,4] x) => (float[N,4] y) { m = ReduceMean<axes=[0]>(x)  y = Sub(x, m) }"
ROW_WISE = "g (float[N,4] x) => (float[N,4] y) { y = Relu(x) }"
OPAQUE = "g (float[N,4] x) => (float[M] y) { s = Constant<value_ints=[-1]>()  y = Reshape(x, s) }"
CLIPS = "g (float[N,3,L] x) => (float[N,3,L] y) { y = Relu(x) }"
CHW = "g (float[3,2,2] x) => (float[1,2,2] y) { y = ReduceMax<axes=[0]>(x) }"
STATEFUL = """g (float[1,4] x, float[2,1,4] state, float gain) => (float[2,1,4] y)
    { s = Add(x, state)  y = Mul(s, gain) }"""


@pytest.fixture
def model(tmp_path):
    return lambda text: save_model(tmp_path / "m.onnx", text)


@pytest.fixture(params=["files", "memory", "iterable"])
def given(request, tmp_path):
    def as_data(items):
        if request.param != "files":
            return items if request.param == "memory" else iter(items)
        (folder := tmp_path / "data").mkdir()
        for number, item in enumerate(items):
            if isinstance(item, dict):
                np.savez(folder / f"{number}.npz", **item)
            else:
                np.save(folder / f"{number}.npy", item)
        return folder

    return as_data


def fed(model, data, **options):
    stream = BatchStream(data, **options).for_inputs(load_model(model).inputs)
    return [stream.data.feeder.feeds(sample) for sample in stream.data.samples()]


@pytest.mark.parametrize(
    ("text", "shapes", "expected"),
    [
        (POOLED.format("N"), [(5, 4), (7, 4)], [(5, 4), (7, 4)]),
        (POOLED.format("N"), [(5, 4), (5, 4)], [(5, 4), (5, 4)]),
        (POOLED.format("N"), [(2, 5, 4)], [(5, 4), (5, 4)]),
        (POOLED.format("N"), [(2, 1, 4)], [(1, 4), (1, 4)]),
        (POOLED.format("batch"), [(2, 4), (1, 4)], [(1, 4)] * 3),
        (CENTRED, [(5, 4), (5, 4)], [(5, 4), (5, 4)]),
        (ROW_WISE, [(2, 4), (3, 4), (4, 4), (4,)], [(1, 4)] * 10),
        (OPAQUE, [(3, 4), (3, 4), (2, 4)], [(1, 4)] * 8),
        (CLIPS, [(3, 5), (3, 6), (2, 3, 7)], [(1, 3, 5), (1, 3, 6), (1, 3, 7), (1, 3, 7)]),
        (CHW, [(3, 2, 2), (2, 3, 2, 2)], [(3, 2, 2)] * 3),
    ],
)
def test_one_rule_for_every_source(model, given, text, shapes, expected):
    items = [gaussian(*shape, seed=seed) for seed, shape in enumerate(shapes)]
    inputs = [feeds["x"] for feeds in fed(model(text), given(items))]
    assert [each.shape for each in inputs] == expected
    np.testing.assert_array_equal(np.concatenate(inputs, None), np.concatenate(items, None))


def test_a_saved_feed_is_fed_whole(model, given):
    feeds = [{"x": gaussian(1, 4), "state": gaussian(2, 1, 4), "gain": np.float32(n)} for n in (2, 3)]
    np.testing.assert_equal(fed(model(STATEFUL), given(feeds)), feeds)


def test_point_clouds_give_the_table_of_a_cloud_a_sample(model, given):
    path, clouds = model(POOLED.format("P")), [gaussian(50 + n, 4, seed=n) for n in range(4)]
    statistics = calib.collect(path, given(clouds), threads=1)
    assert statistics.samples == 4
    assert statistics.table() == calib.collect(path, [each[None] for each in clouds], threads=1).table()


def test_where_both_readings_fit_both_are_named(model, given, caplog):
    both = r"both as 5 samples and as one sample.*x\[:, None\].*x\[None\]"
    with pytest.raises(CalibError, match=both):
        fed(model(OPAQUE), given([gaussian(n, 4) for n in (3, 4, 5)]), skip_bad=True)
    with pytest.raises(CalibError, match=both):
        fed(model(POOLED.format("P")), gaussian(5, 4))
    assert len(fed(model(CENTRED), gaussian(5, 4))) == 5
    assert "It is read as 5 samples" in caplog.text


@pytest.mark.parametrize("text", [CHW, "g (float[3,2,2] x) => (float[3,2,2] y) { y = Relu(x) }"])
def test_tensorrt_gets_every_image_of_a_model_without_a_batch_axis(model, given, text):
    images = gaussian(4, 3, 2, 2)
    stream = BatchStream(given([images]), 2).for_inputs(load_model(model(text)).inputs)
    np.testing.assert_array_equal([batch["x"] for batch in full_batches(stream.data, ["x"])], images)


def test_arrays_in_memory_are_picked_and_labelled_as_a_file_is(model):
    rows = np.arange(8, dtype=np.float32).repeat(4).reshape(8, 4)
    for data in (rows, {"x": rows}, [rows[:5], rows[5:]]):
        assert [feeds["x"][0, 0] for feeds in fed(model(ROW_WISE), data, samples=4)] == [1, 3, 5, 7]
        with pytest.raises(CalibError, match="3 labels for 8 samples"):
            BatchStream(data, labels=[1, 2, 3])


def test_clouds_take_a_label_each(model, given):
    stream = BatchStream(given([gaussian(5, 4), gaussian(6, 4)]), labels=[7, 8])
    fitted = stream.for_inputs(load_model(model(POOLED.format("P"))).inputs)
    assert [sample.label for sample in fitted.data.samples()] == [7, 8]


def test_a_data_loaders_targets_are_labels(model):
    torch = pytest.importorskip("torch")
    x, y = torch.from_numpy(gaussian(5, 4)).requires_grad_(), torch.arange(5)
    loader = torch.utils.data.DataLoader(torch.utils.data.TensorDataset(x, y), batch_size=2)
    stream = BatchStream(loader, 9).for_inputs(load_model(model(ROW_WISE)).inputs)
    np.testing.assert_array_equal(*stream, x.detach())
    assert stream.labels == [0, 1, 2, 3, 4]


@pytest.mark.parametrize(
    ("form", "labels"),
    [
        (lambda a, b: (a, b), [None, None]),
        (lambda a, b: (a, b, np.array([3, 4])), [3, 4]),
        (lambda a, b: [[a, b], ("cat", "dog")], ["cat", "dog"]),
        (lambda a, b: ({"b": b, "a": a}, np.array([[3], [4]])), [3, 4]),
        (lambda a, b: (a, b, [{"boxes": a}, {"boxes": b}]), [None, None]),
        (lambda a, b: (a, b, np.ones((2, 9))), [None, None]),
        (lambda a, b: (a, b, ("0.png", "1.png"), np.array([3, 4]), np.arange(2)), [3, 4]),
        (lambda a, b: ({"b": b, "a": a}, np.array([3, 4]), ("0.png", "1.png")), [3, 4]),
        (lambda a, b: {"a": a, "b": b, "target": [3, 4], "path": ["x", "y"], "boxes": [a, a[:1]]}, [3, 4]),
    ],
)
def test_the_forms_of_a_batch(model, form, labels):
    path = model("g (float[N,4] a, float[N,4] b) => (float[N,4] y) { y = Sub(a, b) }")
    a, b = gaussian(2, 4), gaussian(2, 4, seed=1)
    stream = BatchStream([form(a, b)], 2).for_inputs(load_model(path).inputs)
    np.testing.assert_equal(list(stream), [{"a": a, "b": b}])
    assert stream.labels == labels


@pytest.mark.parametrize(
    ("form", "labels"),
    [
        (lambda x: (x, np.array([3, 4]), ("0.png", "1.png")), [3, 4]),
        (lambda x: [x, np.array([3, 4]), np.arange(2)], [3, 4]),
        (lambda x: [x, x + 1], [None, None]),
        (lambda x: {"image": x, "label": np.array([3, 4]), "id": np.arange(2), "file": ["a", "b"]}, [3, 4]),
        (lambda x: (tuple(x), ({"boxes": x}, {"boxes": x})), [None, None]),
    ],
)
def test_a_batch_of_one_input_may_bring_anything_else(model, form, labels):
    stream = BatchStream(iter([form(x := gaussian(2, 4))]), 2).for_inputs(load_model(model(ROW_WISE)).inputs)
    np.testing.assert_equal(list(stream), [x])
    assert stream.labels == labels


@pytest.mark.parametrize("form", [list, lambda x: [{"x": row} for row in x], lambda x: {"a": x, "b": x}])
def test_what_may_be_several_samples_is_not_cut_to_one(model, form):
    with pytest.raises(CalibError, match=r"by input name|under that input's name"):
        fed(model(ROW_WISE), [form(gaussian(3, 4))])


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_an_npz_is_listed_without_its_data_and_read_in_any_order(tmp_path, save):
    rows = np.rint(gaussian(200, 20_000) * 2)
    save(tmp_path / "x.npz", x=rows, labels=np.arange(200))
    tracemalloc.start()
    samples = list(BatchStream(tmp_path / "x.npz").data.samples())
    for row in np.random.default_rng(0).permutation(200):
        assert samples[row].label == row
        assert (samples[row].load()["x"] == rows[row]).all()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < rows.nbytes / 2
    assert (pickle.loads(pickle.dumps(samples[7])).load()["x"] == rows[7]).all()


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_small_rows_of_an_npz_are_read_in_any_order(tmp_path, save):
    save(tmp_path / "x.npz", x=(rows := gaussian(500, 111)))
    samples = list(BatchStream(tmp_path / "x.npz").data.samples())
    np.testing.assert_array_equal([sample.load()["x"] for sample in reversed(samples)], rows[::-1])


def test_a_flipped_bit_in_an_npz_is_found(tmp_path):
    np.savez(path := tmp_path / "x.npz", np.zeros((9, 999)))
    path.write_bytes(path.read_bytes()[:9000] + b"\1" + path.read_bytes()[9001:])
    with pytest.raises(CalibError, match=r"damaged.*CRC"):
        list(BatchStream(path))


def test_huge_shapes_are_refused_unread(tmp_path, model):
    np.save(tmp_path / "empty.npy", np.empty((10**12, 0)))
    with pytest.raises(CalibError, match="with no values"):
        BatchStream(tmp_path / "empty.npy")
    np.savez_compressed(tmp_path / "wide.npz", np.zeros((1, 2**25), np.uint8))
    with zipfile.ZipFile(tmp_path / "header.npz", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("x.npy", b"\x93NUMPY\2\0" + (2**25).to_bytes(4, "little") + bytes(2**25))
    path = model(ROW_WISE)
    tracemalloc.start()
    for name, message in (("wide.npz", "does not fit the input"), ("header.npz", "is damaged")):
        with pytest.raises(CalibError, match=message):
            fed(path, tmp_path / name)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 2**24


@pytest.mark.parametrize(("text", "is_noted"), [(OPAQUE, True), (ROW_WISE, False)])
def test_equal_lengths_are_rows_in_silence_only_for_a_batch_axis(model, given, caplog, text, is_noted):
    assert len(fed(model(text), given([gaussian(5, 4), gaussian(5, 4)]))) == 10
    assert ("both as 5 samples and as one sample" in caplog.text) == is_noted


def test_labels_of_another_length_are_not_dropped(model, given):
    with pytest.raises(CalibError, match="'x' has 5 and 'labels' has 4"):
        fed(model(ROW_WISE), given([{"x": gaussian(5, 4), "labels": np.arange(4)}]))


def test_a_feed_keeps_its_lone_label(model, given):
    data = given([{"x": gaussian(1, 4), "labels": np.array(label)} for label in (3, 4)])
    stream = BatchStream(data).for_inputs(load_model(model(ROW_WISE)).inputs)
    assert [sample.label for sample in stream.data.samples()] == [3, 4]


@pytest.mark.parametrize(
    "text",
    [
        "g (float[N,4] x) => (float y) { y = Neg(x) }",
        "g (float[N,4] x) => (float y) { y = ReduceMean<keepdims=0>(x) }",
        "g (float[N,4] x) => (float[1,4] y) <float[1,4] r> { r = Relu(x)  y = Neg(r) }",
    ],
)
def test_a_stated_size_or_a_loss_does_not_make_a_batch_one_sample(model, given, text):
    assert len(fed(model(text), given([gaussian(5, 4)]))) == 5
