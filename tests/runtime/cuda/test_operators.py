"""Each operator against ONNX Runtime, alone and in a stack of passes."""

from pathlib import Path

import numpy as np
import onnx
import pytest
import torch

from calib.graph.load import load_model
from calib.graph.ort_runner import OrtRunner
from calib.runtime.cuda.gpu import Gpu
from calib.runtime.cuda.operators.registry import OPERATORS
from calib.runtime.cuda.program import Program
from tests.support import gaussian


def ints(*values):
    return np.array(values, np.int64)


def floats(*values):
    return np.array(values, np.float32)


def case(op, *inputs, opset=18, outputs=1, **attributes):
    """A tuple among the inputs is the shape of random data, a function makes data, an array is a weight."""
    name = "-".join([op, str(opset), *(f"{key}={value}" for key, value in attributes.items())])
    return pytest.param(op, inputs, opset, outputs, attributes, id=name[:80])


IMAGE = (2, 4, 7, 9)
FILTERS = gaussian(6, 4, 3, 3)
CHANNELS = [gaussian(4, seed=seed) for seed in range(3)]


def positive(seed):
    return np.abs(gaussian(3, 5, seed=seed)) + 0.1


def flags(seed):
    return gaussian(3, 5, seed=seed) > 0


def whole(seed):
    return np.rint(gaussian(3, 5, seed=seed) * 2).astype(np.int64)


def halves(seed):
    return np.rint(gaussian(*IMAGE, seed=seed) * 200) / 2


UNARY = (
    "Abs Atan Ceil Cos Elu Erf Exp Floor HardSigmoid HardSwish Identity IsNaN LeakyRelu Mish Neg Relu Round"
)
BINARY = "Add Sub Mul Div Max Min Sum PRelu Greater GreaterOrEqual Less LessOrEqual"
REDUCING = "ReduceL1 ReduceL2 ReduceMax ReduceMean ReduceMin ReduceSum ReduceSumSquare"
CASES = [
    *(case(op, (3, 5)) for op in f"{UNARY} Sigmoid Sign Sin Softplus Softsign Tanh Dropout".split()),
    *(case(op, positive) for op in ("Log", "Sqrt", "Reciprocal")),
    *(case(op, (2, 3, 5), (3, 1)) for op in BINARY.split()),
    *(case(op, flags, flags) for op in ("And", "Or", "Xor")),
    *(case(op, IMAGE, ints(1, -1), keepdims=0) for op in REDUCING.split()),
    case("ReduceMean", IMAGE, opset=11, axes=[2]),
    case("ReduceSum", whole),
    case("ReduceL2", lambda _: np.float16([[300, 400], [600, 800]]), ints(1)),
    case("Not", flags),
    case("Equal", whole, whole),
    case("Where", flags, (3, 5), floats(-np.inf)),
    case("Div", whole, ints(-2)),
    case("Mod", whole, ints(-3)),
    case("Mod", (3, 5), floats(0.7), fmod=1),
    case("Pow", (3, 5), np.int64(3)),
    case("Gelu", (3, 5), opset=20, approximate="tanh"),
    case("Clip", (3, 5), None, np.float32(0.5)),
    case("Clip", lambda _: floats(-np.inf, 0, np.inf), None, np.float32(1)),
    case("Clip", whole, np.int64(-1)),
    case("Clip", (3, 5), opset=9, min=-0.25, max=0.5),
    case("Cast", (3, 5), to=onnx.TensorProto.INT32),
    case("CastLike", whole, floats(0)),
    case("ArgMax", whole, axis=1),
    case("CumSum", (3, 5), np.int64(-1)),
    case("TopK", whole, ints(3), outputs=2),
    case("QuantizeLinear", halves, np.float32(1), np.int8(0)),
    case("QuantizeLinear", IMAGE, np.float32(0.02)),
    case("QuantizeLinear", IMAGE, floats(0.1, 0.01), np.uint8([3, 128]), axis=0),
    case(
        "DequantizeLinear",
        lambda seed: whole(seed).astype(np.int8),
        floats(1, 2, 3),
        np.int8([0, -128, 5]),
        axis=0,
    ),
    case("Shape", IMAGE, start=-2),
    case("Size", IMAGE),
    case("ConstantOfShape", lambda _: ints(2, 3), value=onnx.numpy_helper.from_array(floats(7))),
    case("Range", lambda seed: np.array(seed % 2), np.int64(-8), np.int64(-5)),
    case("Reshape", IMAGE, ints(0, -1, 3)),
    case("Flatten", IMAGE, axis=0),
    case("Flatten", IMAGE, axis=-1),
    case("Squeeze", (1, 3, 1)),
    case("Squeeze", (1, 3, 1), opset=11, axes=[-1]),
    case("Unsqueeze", (3, 5), ints(-1, 0)),
    case("Transpose", IMAGE),
    case("Transpose", IMAGE, perm=[0, 2, 3, 1]),
    case("Expand", (3, 1), ints(2, 1, 4)),
    case("Tile", (3, 5), ints(2, 3)),
    case("Concat", (3, 5), gaussian(3, 2), (3, 1), axis=-1),
    case("Split", IMAGE, ints(2, 5), outputs=2, axis=2),
    case("Split", (3, 0), opset=13, outputs=2, axis=1),
    case("Split", IMAGE, outputs=3, axis=2, num_outputs=3),
    case("Slice", IMAGE, opset=9, starts=[1, -3], ends=[2**63 - 1, -1], axes=[1, 3]),
    case("Slice", IMAGE, ints(-1, 7, 1), ints(-(2**63) + 1, 1, 99), ints(1, -1, 2), ints(-1, -2, 3)),
    case("Slice", IMAGE, ints(3), ints(1)),
    case("Slice", IMAGE, ints(-1, -1), ints(2**63 - 1, 2**31 - 1), ints(2, 3), ints(-1, -2)),
    case("Gather", IMAGE, np.int64(-1), axis=2),
    case("Gather", gaussian(20, 4), whole),
    case("GatherElements", (3, 20), whole, axis=1),
    case("Pad", IMAGE, ints(0, 0, 1, -2, 0, 1, 2, 3), np.float32(1.5)),
    case("Pad", IMAGE, opset=9, pads=[0, 0, 1, 2, 0, 0, 2, 3], mode="reflect"),
    case("Pad", IMAGE, ints(1, 2), None, ints(-1), mode="edge"),
    case("DepthToSpace", (2, 8, 3, 5), blocksize=2),
    case("DepthToSpace", (2, 8, 3, 5), blocksize=2, mode="CRD"),
    case("SpaceToDepth", (2, 3, 4, 6), blocksize=2),
    case("Trilu", IMAGE, np.int64(1), upper=0),
    case("Conv", IMAGE, FILTERS, gaussian(6), pads=[1, 1, 1, 1], strides=[2, 1], dilations=[1, 2]),
    case("Conv", IMAGE, gaussian(4, 1, 3, 3), pads=[0, 1, 1, 2], group=4),
    case("Conv", IMAGE, gaussian(6, 4, 2, 4), auto_pad="SAME_LOWER", strides=[2, 2]),
    case("Conv", (2, 4, 9), gaussian(3, 4, 4), auto_pad="SAME_UPPER"),
    case("Conv", (1, 2, 4, 5, 6), gaussian(3, 2, 2, 2, 2), auto_pad="VALID"),
    case("ConvTranspose", IMAGE, gaussian(4, 3, 3, 3), strides=[2, 2], pads=[1] * 4, output_padding=[1, 0]),
    case("ConvTranspose", IMAGE, gaussian(4, 3, 3, 3), gaussian(6), pads=[0, 1, 1, 0], group=2),
    case("MaxPool", IMAGE, kernel_shape=[3, 3], pads=[1] * 4, strides=[2, 2]),
    case("MaxPool", IMAGE, kernel_shape=[2, 2], strides=[2, 2], ceil_mode=1),
    case("MaxPool", IMAGE, kernel_shape=[2, 2], auto_pad="SAME_UPPER"),
    case("AveragePool", IMAGE, kernel_shape=[3, 3], pads=[1] * 4),
    case("AveragePool", IMAGE, kernel_shape=[2, 2], strides=[2, 2], ceil_mode=1),
    case("AveragePool", IMAGE, kernel_shape=[3, 2], pads=[0, 0, 2, 1]),
    case("AveragePool", IMAGE, kernel_shape=[3, 2], pads=[0, 0, 2, 1], count_include_pad=1),
    case("GlobalAveragePool", IMAGE),
    case("GlobalMaxPool", IMAGE),
    case("MatMul", IMAGE, (4, 9, 3)),
    case("Gemm", (5, 3), gaussian(4, 5), gaussian(4), alpha=0.5, beta=2.0, transA=1, transB=1),
    case("Einsum", (3, 5), (5, 2), equation="ij,jk->ki"),
    case("BatchNormalization", IMAGE, *CHANNELS, floats(1, 2, 3, 0), epsilon=0.01),
    case("InstanceNormalization", IMAGE, *CHANNELS[:2]),
    case("LayerNormalization", IMAGE, gaussian(7, 9), gaussian(7, 9, seed=1), axis=2),
    case("Softmax", IMAGE, axis=1),
    case("Softmax", IMAGE, opset=11),
    case("LogSoftmax", IMAGE),
    case("Upsample", IMAGE, floats(1, 1, 2, 3), opset=9),
    case("Resize", IMAGE, floats(1, 1, 2, 1.5), opset=10, mode="linear"),
    case("Resize", IMAGE, None, None, ints(3, 20), axes=[2, 3], nearest_mode="round_prefer_ceil"),
    *(
        case("Resize", IMAGE, None, floats(1, 1, 1.7, 0.6), mode=mode, coordinate_transformation_mode=rule)
        for mode in ("nearest", "linear", "cubic")
        for rule in ("half_pixel", "pytorch_half_pixel", "asymmetric", "align_corners")
    ),
    case("Resize", IMAGE, None, floats(1, 1, 1.1, 1.1), mode="linear"),
    case("GridSample", IMAGE, (2, 3, 5, 2)),
]


def data_for(given, seed):
    return gaussian(*given, seed=seed) if isinstance(given, tuple) else given(seed)


def one_node_model(op, inputs, opset, outputs, attributes):
    names = ["" if given is None else f"x{i}" for i, given in enumerate(inputs)]
    results = [f"y{i}" for i in range(outputs)]
    graph = onnx.helper.make_graph([onnx.helper.make_node(op, names, results, **attributes)], op, [], [])
    graph.output.extend(onnx.ValueInfoProto(name=name) for name in results)
    for name, given in zip(names, inputs, strict=True):
        if isinstance(given, np.ndarray | np.generic):
            graph.initializer.append(onnx.numpy_helper.from_array(np.asarray(given), name))
        elif name:
            example = data_for(given, 0)
            element = onnx.helper.np_dtype_to_tensor_dtype(example.dtype)
            graph.input.append(onnx.helper.make_tensor_value_info(name, element, example.shape))
    return load_model(
        onnx.helper.make_model(graph, ir_version=9, opset_imports=[onnx.helper.make_opsetid("", opset)])
    )


@pytest.mark.filterwarnings("error")  # Above all vmap's, that it has no rule and loops instead.
@pytest.mark.parametrize(("op", "inputs", "opset", "outputs", "attributes"), CASES)
def test_agrees_with_onnx_runtime(cuda, op, inputs, opset, outputs, attributes):
    model = one_node_model(op, inputs, opset, outputs, attributes)
    passes = [
        {spec.name: data_for(inputs[int(spec.name[1:])], 3 * i + n) for i, spec in enumerate(model.inputs)}
        for n in range(3)
    ]
    expected = list(map(OrtRunner(model, model.outputs), passes))
    program = Program(model, model.outputs, cuda.device)
    for depth in (1, 3):
        stack = {name: np.stack([feeds[name] for feeds in passes[:depth]]) for name in passes[0]}
        seen = {}
        with cuda.active():
            feeds = {name: torch.from_numpy(array).to(cuda.device) for name, array in stack.items()}
            program.run(feeds, lambda observed, seen=seen: seen.setdefault(observed.name, observed).values)
        for name in model.outputs:
            found = seen[name].values.cpu().numpy()
            for index in range(depth):
                right = expected[index][name]
                one = found[index] if seen[name].stacked else found
                assert (one.shape, one.dtype) == (right.shape, right.dtype)
                np.testing.assert_allclose(one, right, rtol=1e-5, atol=1e-5)
    assert all(step.operator for step in program.schedule.steps)


@pytest.mark.parametrize(("op", "inputs", "opset", "outputs", "attributes"), CASES)
def test_a_cuda_graph_gives_what_a_plain_run_does(gpu, caplog, op, inputs, opset, outputs, attributes):
    model = one_node_model(op, inputs, opset, outputs, attributes)
    device = Gpu(gpu, 1)
    repeated = device.runner(model, model.outputs)
    for n in range(6):
        passes = [
            {
                spec.name: data_for(inputs[int(spec.name[1:])], i + n + k)
                for i, spec in enumerate(model.inputs)
            }
            for k in range(2)
        ]
        np.testing.assert_equal(
            repeated.together(passes), device.runner(model, model.outputs).together(passes)
        )
    assert not caplog.messages


def test_every_operator_has_a_case():
    assert {each.values[0] for each in CASES} == set(OPERATORS)


def test_the_manual_lists_every_operator():
    manual = (Path(__file__).parents[3] / "docs/gpu.md").read_text(encoding="utf-8")
    rows = manual.partition("| Kind | Operators |\n|---|---|\n")[2].partition("\n\n")[0].splitlines()
    assert {name for row in rows for name in row.split("|")[2].strip().split(", ")} == set(OPERATORS)
