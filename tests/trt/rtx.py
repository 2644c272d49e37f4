"""TensorRT-RTX, the one real builder that runs without a GPU."""

from tempfile import TemporaryDirectory

import onnx

from calib.errors import CalibError
from calib.runtime.tensorrt.bindings import import_tensorrt
from calib.runtime.tensorrt.network import parsed
from calib.trt.builder import build_engine
from calib.trt.gpus import parse_arch
from calib.trt.kernels import KernelIndex
from calib.trt.plan import Settings
from tests.support import missing

WEIGHTED = ("CONVOLUTION", "DECONVOLUTION", "MATRIX_MULTIPLY")


def require_rtx():
    try:
        return import_tensorrt("This test", rtx=True)
    except CalibError:
        missing("TensorRT-RTX is absent; run: pip install tensorrt-rtx-cu13-libs tensorrt-rtx-cu13-bindings")


def rtx_precisions(model, arch="sm_89"):
    """Each weighted node's precision in a real engine of `model`, a path or a ModelProto."""
    with TemporaryDirectory() as folder:
        path = f"{folder}/model.onnx"
        onnx.save(model if isinstance(model, onnx.ModelProto) else onnx.load(model), path)
        index = KernelIndex(
            build_engine(require_rtx(), path, Settings(arch=parse_arch(arch), typed=True)).kernels
        )
        with parsed(require_rtx(), path, "model") as (_, network):
            layers = map(network.get_layer, range(network.num_layers))
            return {each.name: index.precision_of(each.name) for each in layers if each.type.name in WEIGHTED}
