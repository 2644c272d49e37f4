"""The layouts of Ultralytics' exports, from what their metadata states."""

import math

from calib.data.configs.ultralytics import Stated
from calib.judge.detection.joined import Joined
from calib.judge.detection.layout import Example, Layout, matrix
from calib.judge.detection.listed import Listed


def stated_layout(stated: Stated, example: Example) -> Layout | None:
    """None if the outputs do not fit, as when the head was cut off or replaced after the export."""
    outputs, _ = example
    prototypes = [array.shape[1] for array in outputs.values() if array.ndim == 4]
    keypoints = math.prod(stated.kpt_shape or [0])
    extras = {"detect": 0, "segment": sum(prototypes[:1]), "pose": keypoints, "obb": 1}.get(stated.task)
    found = [(name, rows.shape) for name, array in outputs.items() if (rows := matrix(array)) is not None]
    if extras is None or not found or not stated.names:
        return None
    (name, (height, width)), end = found[0], 4 + len(stated.names)
    # With two classes both of RT-DETR's layouts have six columns, and only the values tell them apart.
    if stated.is_rtdetr and width == end:
        return None if end == 6 else Joined("RT-DETR", name, False, end, False, "centres", True, False)
    if width == 6 + extras and (stated.end2end or stated.nms or stated.is_rtdetr):
        has_corners = stated.task != "obb" and not stated.is_rtdetr
        return Listed("end-to-end", {name: width}, (0, 4, 5), None, has_corners, False)
    if height == end + extras and not (stated.end2end or stated.nms):
        return Joined("YOLOv8", name, True, end, False, "centres", False, True)
    return None
