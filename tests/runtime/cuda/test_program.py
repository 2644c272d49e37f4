"""Whole graphs in PyTorch: placement, freeing, the CPU fallback and the check against ONNX Runtime."""

import re
import weakref

import numpy as np
import pytest
import torch

import calib
from calib.errors import CalibError
from calib.graph.load import load_model
from calib.graph.ort_runner import OrtRunner
from calib.runtime.cuda.context import exact_arithmetic
from calib.runtime.cuda.fallback import Checks
from calib.runtime.cuda.operators.registry import OPERATORS, Operator
from calib.runtime.cuda.program import Program, RaggedError
from tests.support import gaussian, save_model


def run(cuda, program, stack, name="x"):
    seen = {}

    def keep(observed):
        values = observed.epilogue.biased(observed.values) if observed.epilogue else observed.values
        seen[observed.name] = values.cpu().numpy()
        return observed.epilogue.clamped(values) if observed.epilogue else values

    with cuda.active():
        program.run({name: torch.from_numpy(stack).to(cuda.device)}, keep)
    return seen


def assert_agrees(cuda, model, stack, **options):
    program = Program(model, model.outputs, cuda.device, **options)
    given = model.inputs[0].name
    seen, runner = run(cuda, program, stack, given), OrtRunner(model, model.outputs)
    for index, x in enumerate(stack):
        for name, expected in runner({given: x}).items():
            np.testing.assert_allclose(seen[name][index], expected, rtol=1e-4, atol=1e-4)
    return program


@pytest.mark.parametrize(
    ("file", "shape"),
    [("ultraface_RFB-320.onnx", (1, 3, 240, 320)), ("yunet_n_dynamic.onnx", (1, 3, 64, 96))],
)
def test_real_detectors_run_wholly_in_pytorch(cuda, data, file, shape):
    model = load_model(data / "models" / file)
    assert assert_agrees(cuda, model, gaussian(2, *shape)).operators_on_cpu() == []


def test_the_host_never_waits_for_a_tensor(data):
    """Tensors on PyTorch's meta device have no values, so any step that read one would fail."""
    model = load_model(data / "models/yunet_n_dynamic.onnx")
    program = Program(model, model.activations, torch.device("meta"), counted=True)
    seen = {}
    program.run(
        {model.inputs[0].name: torch.empty(4, 1, 3, 64, 64, device="meta")},
        lambda s: seen.setdefault(s.name, s.values),
    )
    assert {seen[name].device.type for name in model.activations} == {"meta"}


def test_a_tensor_is_freed_after_its_last_use(tmp_path):
    text = "g (float[1,8] x) => (float[1,8] y) { a = Exp(x)  b = Neg(a)  c = Abs(b)  d = Add(a, c)  y = Tanh(d) }"
    model = load_model(save_model(tmp_path / "m.onnx", text))
    references, alive = {}, {}

    def watch(observed):
        alive[observed.name] = {name for name, reference in references.items() if reference() is not None} - {
            "x"
        }
        references[observed.name] = weakref.ref(observed.values)
        return observed.values

    Program(model, ["y"], torch.device("cpu")).run({"x": torch.ones(2, 1, 8)}, watch)
    assert (alive["c"], alive["d"], alive["y"]) == ({"a", "b"}, {"a", "c"}, {"d"})


FALLBACKS = {
    "Hardmax": "t = Hardmax(x)",
    "CumSum": "axis = Constant<value_int=1>()  t = CumSum<reverse=1>(x, axis)",
    "MaxPool": "t, i = MaxPool<kernel_shape=[1]>(x)",
    "SequenceAt": "s = SplitToSequence<axis=1>(x)  one = Constant<value_int=1>()  t = SequenceAt(s, one)",
    "TopK": "k = Constant<value_ints=[3]>()  t, i = TopK<sorted=0>(x, k)",
    "Conv": """w = Constant<value=float[1,3,1] {1, 2, 3}>()  t = Conv<strides=[4], auto_pad="SAME_UPPER">(x, w)""",
    "Cast": "a = Abs(x)  u = Cast<to=4>(a)  t = Cast<to=1>(u)",
    "If": """m = ReduceMean<keepdims=0>(x)  zero = Constant<value_float=0.0>()  c = Greater(m, zero)
        t = If(c) <then_branch = a () => (float[1,3,4] p) { p = Exp(x) },
                   else_branch = b () => (float[1,3,4] q) { q = Mul(x, m) }>""",
}


@pytest.mark.parametrize("op", FALLBACKS)
def test_what_pytorch_lacks_runs_in_onnx_runtime(cuda, tmp_path, op):
    text = f"g (float[1,3,4] x) => (float[?,?,?] y) {{ {FALLBACKS[op]}  y = Neg(t) }}"
    model = load_model(save_model(tmp_path / "m.onnx", text))
    assert assert_agrees(cuda, model, gaussian(5, 1, 3, 4)).operators_on_cpu() == [op]


def test_a_nearest_neighbour_that_all_but_ties_is_onnx_runtimes(cuda, tmp_path):
    text = """g (float[39,38] x) => (float[24,48] y) { y = Resize<mode="nearest", nearest_mode="round_prefer_ceil",
        coordinate_transformation_mode="asymmetric">(x, , , sizes) }"""
    model = load_model(save_model(tmp_path / "m.onnx", text, sizes=np.int64([24, 48])))
    assert_agrees(cuda, model, gaussian(2, 39, 38))


def test_a_sequence_is_known_where_types_are_not(cuda, tmp_path):
    text = """g (float[1,8] x) => (float[?,?] y) {
        a = com.microsoft.Gelu(x)  parts = SplitToSequence<axis=1>(a, sizes)  y = SequenceAt(parts, one) }"""
    weights = {"sizes": np.int64([3, 5]), "one": np.int64(1)}
    model = load_model(save_model(tmp_path / "m.onnx", text, domains=["com.microsoft"], **weights))
    assert_agrees(cuda, model, gaussian(2, 1, 8))


@pytest.mark.parametrize(
    "draw",
    ["r = RandomNormal<shape=[1,8]>()", "s = Shape(x)  z = ConstantOfShape(s)  r = RandomNormalLike(z)"],
)
def test_every_pass_draws_its_own_random_values(cuda, tmp_path, draw):
    text = f"g (float[N,8] x) => (float[N,8] y) {{ {draw}  y = Add(x, r) }}"
    program = Program(load_model(save_model(tmp_path / "m.onnx", text)), ["y"], cuda.device)
    assert len(np.unique(run(cuda, program, np.zeros((3, 1, 8), np.float32))["y"])) == 3 * 8


def test_squeezing_an_axis_that_is_longer_than_one_fails_as_on_the_cpu(cuda, tmp_path):
    text = "g (float[N,4] x) => (float[?] y) { y = Squeeze(x, axes) }"
    model = load_model(save_model(tmp_path / "m.onnx", text, axes=np.int64([0])))
    with pytest.raises(CalibError, match="a size that the model takes"):
        run(cuda, Program(model, ["y"], cuda.device), gaussian(2, 3, 4))


def test_a_convolution_that_falls_back_adds_its_bias_once(cuda, tmp_path):
    text = """g (float[1,2,5] x) => (float[1,3,10] c, float[1,3,10] y) {
        c = ConvTranspose<auto_pad="SAME_UPPER", strides=[2]>(x, w, b)  y = Relu(c) }"""
    model = load_model(save_model(tmp_path / "m.onnx", text, w=gaussian(2, 3, 3), b=gaussian(3)))
    assert assert_agrees(cuda, model, gaussian(2, 1, 2, 5), counted=True).operators_on_cpu() == [
        "ConvTranspose"
    ]


def test_a_plugin_runs_through_its_reference(cuda, tmp_path):
    @calib.plugin("Scaled")
    def scaled(x, offset, *, factor):
        return x * factor + offset

    text = "g (float[1,4] x) => (float[1,4] y) { t = mine.Scaled<factor=3.0>(x, w)  y = Relu(t) }"
    model = load_model(save_model(tmp_path / "m.onnx", text, domains=["mine"], w=gaussian(4)), [scaled])
    assert assert_agrees(cuda, model, gaussian(3, 1, 4)).operators_on_cpu() == ["Scaled"]


def test_a_size_that_the_model_cannot_take_gets_the_cpus_message(cuda, tmp_path):
    text = "g (float[1,N] x) => (float[1,2] y) { y = MatMul(x, w) }"
    model = load_model(save_model(tmp_path / "m.onnx", text, w=gaussian(4, 2)))
    program = Program(model, ["y"], cuda.device)
    with pytest.raises(CalibError, match="a size that the model takes"):
        run(cuda, program, gaussian(2, 1, 5))
    assert program.operators_on_cpu() == []


def test_shapes_that_depend_on_values_cannot_be_stacked(cuda, tmp_path):
    model = load_model(save_model(tmp_path / "m.onnx", "g (float[4] x) => (int64[1,N] y) { y = NonZero(x) }"))
    stack = np.float32([[0, 1, 0, 2], [0, 0, 0, 1]])
    assert_agrees(cuda, model, stack[:1])
    with pytest.raises(RaggedError):
        assert_agrees(cuda, model, stack)


@pytest.mark.parametrize(
    ("wrong", "fault"),
    [
        (lambda x: x.tanh() * 1.01, "differ by 1.00%"),
        (lambda x: x.tanh().flip(-1), "differ by"),
        (lambda x: x.tanh().T, r"\[8, 1\] instead of"),
        (lambda x: x.log(), "finite"),
    ],
)
def test_the_check_names_the_operator_at_fault_and_replaces_it(
    cuda, tmp_path, monkeypatch, caplog, wrong, fault
):
    text = "g (float[1,8] x) => (float[1,8] y) { a = Neg(x)  b = Tanh(a)  y = Exp(b) }"
    model = load_model(save_model(tmp_path / "m.onnx", text))
    monkeypatch.setitem(OPERATORS, "Tanh", Operator(wrong))
    assert assert_agrees(cuda, model, gaussian(2, 1, 8), checks=Checks()).operators_on_cpu() == ["Tanh"]
    assert re.search(f"disagree on 'b', from Tanh node.*{fault}", caplog.text)


@pytest.mark.parametrize(
    ("text", "stack"),
    [
        (
            "(float[1,2,300,300] x) => (float[?] y) { y = InstanceNormalization(x, ones, ones) }",
            np.full((2, 1, 2, 300, 300), 114.3, np.float32),
        ),
        (
            "(float[1,2,1500,1500] x) => (float[?] y) { y = GlobalAveragePool(x) }",
            np.full((1, 1, 2, 1500, 1500), 0.7, np.float32),
        ),
        (
            "(float16[1,64] x) => (float16[?] y) { a = Exp(x)  m = ReduceMean(a)  y = Sub(a, m) }",
            gaussian(2, 1, 64).astype(np.float16) / 200,
        ),
    ],
    ids=["normalised blank image", "long mean", "float16 that cancels"],
)
def test_the_check_does_not_stop_an_operator_that_magnifies_rounding(cuda, tmp_path, text, stack):
    model = load_model(save_model(tmp_path / "m.onnx", f"g {text}", ones=np.ones(2, np.float32)))
    found = run(cuda, Program(model, ["y"], cuda.device, Checks()), stack)["y"][-1]
    np.testing.assert_allclose(found, OrtRunner(model, ["y"])({"x": stack[-1]})["y"], rtol=2e-3, atol=2e-3)


def test_the_callers_tf32_settings_are_put_back():
    matmul = torch.backends.cuda.matmul
    matmul.allow_tf32 = True
    try:
        with exact_arithmetic():
            assert (
                matmul.fp32_precision == "ieee"
                if hasattr(torch.backends, "fp32_precision")
                else not matmul.allow_tf32
            )
        assert matmul.allow_tf32
        assert torch.backends.cudnn.allow_tf32
    finally:
        matmul.allow_tf32 = False
