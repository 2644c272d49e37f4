"""A detector that finds a painted square, with images and labels for it."""

import numpy as np
from PIL import Image

import calib
from tests.support import save_model

SIDE, CELL = 64, 16
# One range keeps the scores, and the other rounds every one of them to zero.
FINE, BLIND = (calib.Table({"x": 1 / 127, "cells": scale, "scores": 1 / 127}) for scale in (1 / 127, 9))


def detector(path, end_to_end=False):
    """Each of 16 cells scores the classes red, green and blue by its colour. The head is v8's, or [N, K, 6]."""
    top_left = CELL * np.float32([(x, y) for y in range(4) for x in range(4)]).T[None]
    boxes = np.concatenate([top_left + CELL / 2, np.full_like(top_left, CELL)], 1)
    head = "y = Concat <axis = 1> (boxes, rows)"
    if end_to_end:
        boxes = np.concatenate([top_left, top_left + CELL], 1)
        head = """best = ReduceMax <axes = [1]> (rows)  index = ArgMax <axis = 1> (rows)
            label = Cast <to = 1> (index)  joined = Concat <axis = 1> (boxes, best, label)
            y = Transpose <perm = [0, 2, 1]> (joined)"""
    text = f"""m (float[1,3,{SIDE},{SIDE}] x) => (y) {{
        cells = AveragePool <kernel_shape = [{CELL}, {CELL}], strides = [{CELL}, {CELL}]> (x)
        [colours] scores = Conv (cells, w)  rows = Reshape (scores, shape)  {head} }}"""
    return save_model(path, text, w=np.eye(3, dtype="f").reshape(3, 3, 1, 1), shape=[1, 3, 16], boxes=boxes)


def paint(folder, count=12):
    """Images of twice the input's size, with YOLO labels. Gives each one's name, class and corners."""
    (folder / "images").mkdir(parents=True)
    (folder / "labels").mkdir()
    objects = []
    for number in range(count):
        label, left, top = number % 3, 32 * (number % 4), 32 * (number // 4 % 4)
        pixels = np.zeros((128, 128, 3), np.uint8)
        pixels[top : top + 32, left : left + 32, label] = 250 - 10 * (number % 12)
        Image.fromarray(pixels).save(folder / f"images/{number}.png")
        (folder / f"labels/{number}.txt").write_text(
            f"{label} {(left + 16) / 128} {(top + 16) / 128} .25 .25\n"
        )
        objects.append((f"{number}.png", label, np.array([[left, top, left + 32, top + 32]])))
    return objects
