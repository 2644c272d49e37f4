"""What `eval` and `tune` ask of the device."""

from concurrent.futures import ThreadPoolExecutor
from types import NoneType

import numpy as np
import onnx_ir as ir
import pytest
import torch

from calib.errors import CalibError
from calib.graph.load import load_model
from calib.graph.session import RuntimeRefusal
from calib.graph.weights import DerivedWeight
from calib.runtime.cuda.array import GpuArray
from calib.runtime.cuda.gpu import Gpu
from calib.runtime.cuda.operators.registry import OPERATORS, Operator
from calib.runtime.cuda.program import Program
from calib.runtime.device import Device
from tests.support import gaussian, save_model


@pytest.fixture
def quantized(tmp_path):
    text = """g (float[N,8] x) => (float[N,4] y) {
        q = QuantizeLinear(x, scale, zero)  dq = DequantizeLinear(q, scale, zero)
        wq = QuantizeLinear(w, scales, zeros)  wdq = DequantizeLinear(wq, scales, zeros)
        y = MatMul(dq, wdq) }"""
    steps = {"scale": np.float32(0.01), "scales": np.float32([0.1, 0.2, 0.01, 0.02])}
    zeros = {"zero": np.int8(0), "zeros": np.zeros(4, np.int8)}
    return load_model(save_model(tmp_path / "q.onnx", text, w=gaussian(8, 4), **steps, **zeros))


def test_a_runner_gives_any_tensor_of_a_qdq_model(cuda, quantized):
    names, feeds = ["y", "x", "dq", "wdq", "w"], {"x": gaussian(5, 8)[::-1]}
    found, expected = (device.runner(quantized, names)(feeds) for device in (Gpu(cuda, 1), Device(1)))
    assert list(found) == names
    for name in names:
        np.testing.assert_allclose(found[name], expected[name], atol=1e-6)


@pytest.mark.parametrize("room", [0, 2])
def test_a_stack_that_does_not_fit_is_halved_but_a_pass_never(cuda, quantized, monkeypatch, room):
    run, stacks = Program.run, []

    def cramped(self, feeds, observer):
        if len(feeds["x"]) > room:
            raise torch.cuda.OutOfMemoryError("CUDA out of memory.")
        stacks.append(tuple(feeds["x"].shape))
        run(self, feeds, observer)

    monkeypatch.setattr(Program, "run", cramped)
    runner, passes = Gpu(cuda, 1).runner(quantized, ["y"]), [{"x": gaussian(7, 8, seed=n)} for n in range(8)]
    if not room:
        with pytest.raises(CalibError, match=r"does not fit.*cpu"):
            runner.together(passes)
        return
    for feeds, found in zip(passes, runner.together(passes), strict=True):
        np.testing.assert_allclose(found["y"], Device(1).runner(quantized, ["y"])(feeds)["y"], atol=1e-6)
    assert stacks == [(2, 7, 8)] * 4


def test_passes_given_together_fill_stacks_by_shape_and_keep_their_order(cuda, quantized, monkeypatch):
    run, stacks = Program.run, []

    def noted(self, feeds, observer):
        stacks.append(tuple(feeds["x"].shape))
        run(self, feeds, observer)

    runner = Gpu(cuda, 4).runner(quantized, ["y"])
    passes = [{"x": gaussian(1 + n % 2, 8, seed=n)} for n in range(9)]
    alone = [runner(feeds)["y"] for feeds in passes]
    monkeypatch.setattr(Program, "run", noted)
    for found, expected in zip(runner.together(passes), alone, strict=True):
        np.testing.assert_allclose(found["y"], expected, atol=1e-6)
    assert stacks == [(5, 1, 8), (4, 2, 8)]


def test_one_bad_call_fails_alone(cuda, tmp_path):
    text = "g (float[1,N] x) => (float y) { y = MatMul(x, w) }"
    runner = Gpu(cuda, 4).runner(load_model(save_model(tmp_path / "m.onnx", text, w=gaussian(4, 2))), ["y"])
    with ThreadPoolExecutor(4) as pool:
        futures = [pool.submit(runner, {"x": gaussian(1, size)}) for size in (4, 4, 5, 4)]
    assert [type(each.exception()) for each in futures] == [NoneType, NoneType, RuntimeRefusal, NoneType]


def test_passes_share_a_stack_where_the_shapes_that_they_are_given_agree(cuda, tmp_path):
    text = "g (float[N,6] x, int64[K] shape) => (float y) { y = Reshape(x, shape) }"
    runner = Gpu(cuda, 4).runner(load_model(save_model(tmp_path / "m.onnx", text)), ["y"])
    shapes = [(3, 4), (6, 2), (3, 4)]
    passes = [{"x": gaussian(2, 6, seed=n), "shape": np.int64(each)} for n, each in enumerate(shapes)]
    for feeds, found in zip(passes, runner.together(passes), strict=True):
        np.testing.assert_array_equal(found["y"], feeds["x"].reshape(feeds["shape"]))


@pytest.mark.parametrize(
    "body",
    [
        "s = Shape(x)  n = Cast<to=1>(s)  m = ReduceSum(n)  y = Mul(x, m)",
        "p = Relu(x)  i = NonZero(p)  y = Cast<to=1>(i)",
        "m = ReduceMax<keepdims=0>(x)  y = Clip(x, , m)",
    ],
    ids=["uses its shape", "runs on the CPU", "reads a bound from the GPU"],
)
def test_repeated_runs_follow_their_inputs_and_keep_earlier_results(cuda, tmp_path, body):
    model = load_model(save_model(tmp_path / "m.onnx", f"g (float[N,4] x) => (float y) {{ {body} }}"))
    passes = [{"x": gaussian(rows, 4, seed=n)} for n, rows in enumerate([2] * 6 + [3] * 6 + [2])]
    found = list(map(Gpu(cuda, 1).runner(model, ["y"], resident=True), passes))
    for ours, right in zip(found, map(Device(1).runner(model, ["y"]), passes), strict=True):
        np.testing.assert_allclose(np.asarray(ours["y"]), right["y"], rtol=1e-6)


def test_a_derived_weight_is_computed_on_the_gpu(cuda, tmp_path):
    text = "g (float[N,8] x) => (float[N,4] y) { y = MatMul(x, w) }"
    model, given = load_model(save_model(tmp_path / "m.onnx", text, w=gaussian(8, 4))), []
    device, feeds = Gpu(cuda, 1), {"x": gaussian(2, 8)}
    plain, weight = device.runner(model, ["y"])(feeds)["y"], model.values["w"]
    weight.const_value = DerivedWeight(weight.const_value, lambda w: given.append(type(w)) or w * 2)
    np.testing.assert_array_equal(device.runner(model, ["y"])(feeds)["y"], 2 * plain)
    assert given == [GpuArray]
    np.testing.assert_allclose(Device(1).runner(model, ["y"])(feeds)["y"], 2 * plain, atol=1e-5)


def test_a_node_that_disagrees_moves_to_the_cpu_in_every_runner_with_one_notice(
    cuda, quantized, monkeypatch, caplog
):
    monkeypatch.setitem(OPERATORS, "MatMul", Operator(lambda a, b: -a @ b))
    device, feeds = Gpu(cuda, 1), {"x": gaussian(2, 8)}
    for outputs in (["y"], ["y", "dq"]):
        found = device.runner(quantized, outputs)(feeds)["y"]
        np.testing.assert_allclose(found, Device(1).runner(quantized, ["y"])(feeds)["y"], atol=1e-6)
    (notice,) = caplog.messages
    assert "disagree on 'y'" in notice


@pytest.mark.parametrize(
    "zero", [np.int8(0), np.uint8(7), np.zeros((), ir.DataType.FLOAT8E4M3FN.numpy())], ids=str
)
@pytest.mark.parametrize("dtype", [np.float32, np.float16])
def test_a_fused_qdq_pair_gives_onnx_runtimes_values(cuda, tmp_path, caplog, zero, dtype):
    kind = "float" if dtype is np.float32 else "float16"
    text = f"""g ({kind}[N,64] x) => ({kind}[N,64] y) {{
        q = QuantizeLinear(x, scale, zero)  y = DequantizeLinear(q, scale, zero) }}"""
    model = load_model(save_model(tmp_path / "m.onnx", text, opset=19, scale=dtype(2**-8), zero=zero))
    feeds = {"x": gaussian(16, 64).astype(dtype)}
    found, expected = (device.runner(model, ["y"])(feeds)["y"] for device in (Gpu(cuda, 1), Device(1)))
    np.testing.assert_array_equal(found, expected)
    assert len(Program(model, ["y"], cuda.device).schedule.steps) == 1
    assert not caplog.messages
