"""Real models on both devices: how far their scales differ, and the engine beside an ONNX converter.

Usage: python benchmarks/gpu_models.py TEST_DATA      (the converter's column needs onnx2pytorch)
"""

import sys
import warnings
from collections.abc import Callable
from functools import partial
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import onnx
import torch
from gpu_kernels import milliseconds
from harness import MODELS, machine, print_table
from torch import Tensor

import calib
from calib.graph.load import load_model
from calib.graph.model import Model
from calib.runtime.cuda.context import CudaContext
from calib.runtime.cuda.opening import open_context
from calib.runtime.cuda.program import Program


def cases(data: Path) -> dict[Path, calib.BatchStream]:
    demo, coco, preset = calib.demo(), data / "coco128/images", calib.Preprocess.preset
    return {
        demo.model: calib.BatchStream(demo.images, preprocess=demo.preprocess),
        MODELS / "efficientnet_lite0.onnx": calib.BatchStream(
            data / "imagenet_calib", preprocess=preset("imagenet", mean=127 / 255, std=128 / 255)
        ),
        data / "models/ultraface_RFB-320.onnx": calib.BatchStream(
            coco, preprocess=preset("raw", mean=127, std=128)
        ),
        data / "models/yunet_n_dynamic.onnx": calib.BatchStream(
            coco, preprocess=preset("raw", bgr=True, resize="letterbox", size=(480, 480))
        ),
    }


def agreement(path: Path, stream: calib.BatchStream) -> list[object]:
    cpu, gpu = (calib.collect(path, stream, device=device) for device in ("cpu", "cuda"))

    def gaps(method: str) -> np.ndarray:
        ours = gpu.table(method)
        return np.array([abs(ours[name] / scale - 1) for name, scale in cpu.table(method).items()])

    entropy = gaps("entropy")
    moved = f"{(entropy > 1e-4).sum()} of {len(entropy)}"
    return [path.stem, cpu.samples, f"{gaps('minmax').max():.1e}", moved, f"{entropy.max():.1e}"]


def converted(path: Path, image: Tensor) -> Callable[[Tensor], object]:
    from onnx2pytorch import ConvertModel

    warnings.filterwarnings("ignore", module="onnx2pytorch")
    return ConvertModel(onnx.load(path), experimental=True).eval().to(image.device)


def speed(cuda: CudaContext, path: Path, model: Model, stream: calib.BatchStream) -> list[object]:
    """Milliseconds an image, for the forward pass alone."""
    image = torch.from_numpy(np.asarray(next(iter(stream.for_inputs(model.inputs))))).to(cuda.device)
    program, name = Program(model, model.outputs, cuda.device), model.inputs[0].name
    peer = converted(path, image) if find_spec("onnx2pytorch") else None
    row: list[object] = [path.stem]
    with cuda.active(), torch.no_grad():
        for batch in (1, 64):
            stack = image.repeat(batch, 1, 1, 1, 1)
            ours = partial(program.run, {name: stack}, lambda seen: seen.values)
            row.append(f"{milliseconds(ours, calls=3, rounds=3) / batch:.3f}")
            if peer is None or (model.batch and batch > 1):
                row.append("-")
            else:
                row.append(f"{milliseconds(partial(peer, stack[:, 0]), calls=3, rounds=3) / batch:.3f}")
    return row


def main(data: Path) -> None:
    cuda, streams = open_context(), cases(data)
    print(f"{cuda.name}, PyTorch {torch.__version__}, {machine()}")
    print_table(
        ["GPU against CPU", "samples", "min/max: largest gap", "entropy: gaps over 1e-4", "largest"],
        (agreement(*case) for case in streams.items()),
    )
    print_table(
        ["ms an image", "calib, batch 1", "onnx2pytorch", "calib, batch 64", "onnx2pytorch"],
        (speed(cuda, path, load_model(path), stream) for path, stream in streams.items()),
    )


if __name__ == "__main__":
    main(Path(sys.argv[1]))
