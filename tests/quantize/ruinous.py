"""Small models that a table by some plain method ruins. Each function gives a model and a source of its samples."""

import numpy as np

from tests.graphs import weights
from tests.support import gaussian, save_model


def _mixers(count, width=16):
    """Harmless layers from `h0` to `h{count}`, so that one layer in float is a small share of the work."""
    nodes = " ".join(f"[mix{n}] h{n + 1} = MatMul (h{n}, m{n})" for n in range(count))
    rotations = (np.linalg.qr(gaussian(width, width, seed=20 + n))[0] for n in range(count))
    return nodes, {f"m{n}": each for n, each in enumerate(rotations)}


def unread_outliers(path):
    """One feature is huge and nothing depends on it, so the best range clips it."""
    w = weights(8, 8)
    w[0] = 0
    model = save_model(path, "m (float[N,50,8] x) => (float[N,50,8] y) { y = MatMul (x, w) }", w=w)
    return model, lambda count, seed: gaussian(count, 50, 8, seed=seed) * np.float32([60, *[1] * 7])


def weak_channel(path):
    """In `a`, one channel is 400 times the others and counts for no more. No one scale serves both."""
    gains, (mixers, rotations) = np.float32([400, *[1] * 15]), _mixers(8)
    text = f"""m (float[N,20,16] h0) => (float[N,20,16] y) {{
        {mixers}  [loud] a = MatMul (h8, w)  [reader] y = MatMul (a, v) }}"""
    model = save_model(path, text, w=np.diag(gains), v=weights(16, 16) / gains[:, None], **rotations)
    return model, lambda count, seed: gaussian(count, 20, 16, seed=seed)


def rare_defects(path):
    """It flags a bright spot, which one picture in fifty has. To a histogram those are outliers."""
    kernels, votes = gaussian(8, 1, 3, 3) * 0.3, gaussian(8, 2) * 0.3
    kernels[0], votes[0] = 1 / 3, [-1, 1]
    text = """m (float[N,1,16,16] x) => (float[N,2] y) {
        c = Conv (x, kernels)  r = Relu (c)  g = GlobalMaxPool (r)  f = Flatten (g)  y = Gemm (f, votes, bias) }"""

    def pictures(count, seed, share=0.02):
        random, x = np.random.default_rng(seed), gaussian(count, 1, 16, 16, seed=seed) * 0.1
        for index in random.choice(count, round(count * share), replace=False):
            top, left = random.integers(1, 13, 2)
            x[index, 0, top : top + 3, left : left + 3] += random.uniform(1.5, 2)
        return x

    return save_model(path, text, kernels=kernels, votes=votes, bias=np.float32([2, -2])), pictures


def masked(path):
    """Shares are spread over the positions, of which a mask hides some."""
    text = """m (float[N,20,16] x, bool[N,20,1] hidden) => (float[N,20,16] y) {
        scores = MatMul (x, w)  penalty = Where (hidden, lowest, zero)
        masked = Add (scores, penalty)  shares = Softmax <axis = 1> (masked)  y = Mul (shares, x) }"""
    model = save_model(path, text, zero=np.float32(0), lowest=np.float32(-1e4), w=weights(16, 16) / 4)

    def samples(count, seed):
        return {"x": gaussian(count, 20, 16, seed=seed), "hidden": gaussian(count, 20, 1, seed=seed + 99) > 1}

    return model, samples


def tiny_divisors(path):
    """Rows of very unlike loudness are normalised. One scale rounds the quiet rows' lengths to zero."""
    mixers, rotations = _mixers(6)
    text = f"""m (float[N,20,16] x, float[N,20,1] loudness) => (float[N,20,16] h6) {{
        gain = Exp (loudness)  rows = Mul (x, gain)  squares = Mul (rows, rows)
        power = ReduceMean <axes = [2]> (squares)  length = Sqrt (power)  h0 = Div (rows, length)  {mixers} }}"""

    def samples(count, seed):
        return {
            "x": gaussian(count, 20, 16, seed=seed),
            "loudness": gaussian(count, 20, 1, seed=seed + 99) * 2,
        }

    return save_model(path, text, **rotations), samples


def unlike_concat(path):
    """Values in the thousands are joined to values near 1, and the next layer needs both."""
    mixers, rotations = _mixers(12)
    text = f"""m (float[N,20,16] h0) => (float[N,20,16] y) {{
        {mixers}  large = MatMul (h12, up)  small = MatMul (h12, w)
        joined = Concat <axis = 2> (large, small)  [reader] y = MatMul (joined, v) }}"""
    v = weights(16, 16, seed=2) / np.float32([2000] * 8 + [1] * 8)[:, None]
    model = save_model(path, text, up=weights(16, 8) * 2000, w=weights(16, 8, seed=1), v=v, **rotations)
    return model, lambda count, seed: gaussian(count, 20, 16, seed=seed)


def hopeless(path):
    """The input itself has a channel that is 500 times the others, and an input must have a line."""
    sizes = np.float32([500, *[1] * 7])
    text = "m (float[N,8] x) => (y) { a = MatMul (x, v)  r = Tanh (a)  y = MatMul (r, w) }"
    model = save_model(path, text, v=weights(8, 16) / sizes[:, None], w=weights(16, 5))
    return model, lambda count, seed: np.tanh(gaussian(count, 8, seed=seed)) * sizes


def shy_detector(path):
    """YOLOv8's layout. Its scores rest on features that 8 bits blur, so least squares shrinks the rare high ones."""
    text = """m (float[1,8,24,24] x) => (float[1,6,576] y) {
        [body] features = Conv (x, w0, offset)
        [box_conv] raw_boxes = Conv (x, w1)  [score_conv] raw_scores = Conv (features, w2, b2)
        moves = Tanh (raw_boxes)  boxes = Add (moves, anchors)  scores = Sigmoid (raw_scores)
        joined = Concat <axis = 1> (boxes, scores)  y = Reshape (joined, shape) }"""
    w2, offset = np.linalg.qr(gaussian(8, 2))[0].T * 2.6, np.full(8, 160, np.float32)
    centres = np.stack(np.meshgrid(*[np.arange(24) * 26 + 13] * 2))
    model = save_model(
        path,
        text,
        w0=np.eye(8, dtype=np.float32)[..., None, None],
        offset=offset,
        w1=weights(4, 8, 1, 1, seed=1),
        w2=w2[..., None, None],
        b2=-7.5 - w2 @ offset,
        anchors=np.float32([*centres, *np.full((2, 24, 24), 24)]),
        shape=[1, 6, 576],
    )
    return model, lambda count, seed: gaussian(count, 8, 24, 24, seed=seed)
