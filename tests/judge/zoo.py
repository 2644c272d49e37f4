"""A small model of each kind with its samples, and a way to damage an output of its Q/DQ export."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import onnx

import calib
from tests.support import gaussian, save_model

SAMPLES = 60
SIDE, CELL = 64, 16
CENTRES = CELL * (np.float32([(x, y) for y in range(4) for x in range(4)]).T[None] + 0.5)


@dataclass
class Specimen:
    path: object
    data: object

    @cached_property
    def quantized(self):
        return calib.export(self.path, calib.collect(self.path, self.data, threads=1).table("minmax"))

    def evaluate(self, output=None, damage=None, **options):
        """With `damage(array, number)` applied to one output of each sample. One thread keeps them in order."""
        proto, numbers = self.quantized.to_proto(), iter(range(10**6))
        for node in proto.graph.node if output else ():
            for names in (node.input, node.output):
                names[:] = ["sound" if name == output else name for name in names]
        if output:
            proto.graph.node.append(onnx.helper.make_node("Damage", ["sound"], [output]))

        @calib.plugin("Damage")
        def damaged(array):
            return np.asarray(damage(array.copy(), next(numbers))).astype(array.dtype)

        return calib.evaluate(self.path, proto, self.data, plugins=damaged, threads=1, **options)


def stating(path, **metadata):
    """Give the model the metadata that Ultralytics would."""
    model = onnx.load(path)
    onnx.helper.set_model_props(
        model, {key: str(value) for key, value in {"imgsz": [SIDE] * 2, **metadata}.items()}
    )
    onnx.save(model, path)
    return path


def perceptron(folder, last, bias=0, ending="y = Identity (z)", shape=(8,), outputs="y", **more):
    text = f"""m (float[1,{",".join(map(str, shape))}] x) => ({outputs}) {{
        h = MatMul (x, first)  r = Relu (h)  p = MatMul (r, last)  z = Add (p, bias)  {ending} }}"""
    weights = {"first": gaussian(8, 16, seed=1) * 0.4, "last": last, "bias": np.float32(bias)}
    return Specimen(save_model(folder / "m.onnx", text, **weights, **more), gaussian(SAMPLES, *shape, seed=2))


def centred(*shape):
    """Weights under which no class wins by its offset alone."""
    weights = gaussian(*shape, seed=3)
    return weights - weights.mean(0)


def squares(count=SAMPLES):
    """Pictures with three squares each, of red, green or blue."""
    random, pictures = np.random.default_rng(0), np.zeros((count, 3, 4, 4), "f")
    for picture in pictures:
        picture.reshape(3, 16)[random.integers(3, size=3), random.choice(16, 3, replace=False)] = (
            random.uniform(0.5, 1, 3)
        )
    return pictures.repeat(CELL, 2).repeat(CELL, 3) + random.uniform(0, 0.02, (count, 3, SIDE, SIDE)).astype(
        "f"
    )


def convolution(folder, weights, ending="y = Identity (z)"):
    text = f"m (float[1,3,{SIDE},{SIDE}] x) => (y) {{ z = Conv (x, w)  {ending} }}"
    return Specimen(save_model(folder / "m.onnx", text, w=np.float32(weights)[..., None, None]), squares())


def detector(folder, extras=(), constant=0, outputs="y", more="", size=(CELL, CELL), **weights):
    """YOLOv8's layout. Each cell scores the three colours, and `extras` weigh them for the columns that follow."""
    boxes = np.concatenate([CENTRES, np.broadcast_to(np.float32(size)[:, None], CENTRES.shape)], 1)
    text = f"""m (float[1,3,{SIDE},{SIDE}] x) => ({outputs}) {{
        cells = AveragePool <kernel_shape = [{CELL}, {CELL}], strides = [{CELL}, {CELL}]> (x)
        c = Conv (cells, w)  flat = Reshape (c, shape)  rows = Add (flat, constant)
        y = Concat <axis = 1> (boxes, rows)  {more} }}"""
    w = np.float32([*np.eye(3) * 0.95, *extras])[..., None, None]
    constant = np.concatenate(
        [np.zeros((1, 3, 16)), np.broadcast_to(constant, (1, len(extras), 16))], 1
    ).astype("f")
    path = save_model(
        folder / "m.onnx", text, w=w, shape=[1, -1, 16], boxes=boxes, constant=constant, **weights
    )
    return Specimen(path, squares())


def segmenter(folder):
    """A square's mask is a stripe of it, which the coefficients choose."""
    stripes = np.float32([np.indices((SIDE, SIDE))[0] % CELL // 4 == n for n in range(4)])[None] * 2 - 1
    more = "lit = Conv (x, ones)  prototypes = Mul (lit, stripes)"
    extras = [[2, -0.3, -0.3], [-0.3, 2, -0.3], [-0.3, -0.3, 2], [-0.3] * 3]
    return detector(
        folder, extras, 0, "y, prototypes", more, ones=np.ones((1, 3, 1, 1), "f"), stripes=stripes
    )


def poser(folder):
    return detector(folder, np.random.default_rng(0).uniform(-6, 6, (8, 3)), np.tile(CENTRES, (1, 4, 1)))


def rotator(folder):
    return detector(folder, [[2, 1, -0.7]], size=(14, 6))


KINDS = {
    "classes": lambda folder: perceptron(folder, 3 * centred(16, 10)),
    "probabilities": lambda folder: perceptron(folder, 2 * centred(16, 10), ending="y = Softmax (z)"),
    "positions": lambda folder: perceptron(folder, 3 * centred(16, 20), shape=(12, 8)),
    "pixels": lambda folder: convolution(
        folder,
        [[0, 0, 0], *(12 * np.eye(3) - 4)],
        "b = Constant <value = float[4,1,1] {2, 0, 0, 0}> ()  s = Add (z, b)  y = Softmax <axis = 1> (s)",
    ),
    "embeddings": lambda folder: perceptron(folder, gaussian(16, 128), 3),
    "numbers": lambda folder: perceptron(
        folder, gaussian(16, 4) * np.float32([0.1, 6, 6, 6]), [37, 30, 300, 100]
    ),
    "labels": lambda folder: perceptron(
        folder, 3 * centred(16, 10), ending="y = ArgMax <axis = 2> (z)", shape=(12, 8), outputs="y, z"
    ),
    "images": lambda folder: convolution(folder, 0.7 * np.eye(3) + 0.1),
    "detections": detector,
    "masks": segmenter,
    "keypoints": poser,
    "angles": rotator,
}
