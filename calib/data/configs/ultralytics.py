"""What Ultralytics' exporter notes in a model's metadata, and the preprocessing that its predictors apply."""

import ast
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from calib.data.configs import Settings
from calib.data.resize import OPENCV_BILINEAR

_LETTERBOXED_TASKS = ("detect", "segment", "pose", "obb", "semantic")


@dataclass(frozen=True)
class Stated:
    """`imgsz` is height and width. `end2end` is a head that needs no NMS, and `nms` an NMS inside the model.

    `kpt_shape` is the number of keypoints, and of values in each. RT-DETR's task is `detect`.
    """

    task: str
    names: Mapping[int, str]
    imgsz: tuple[int, int]
    end2end: bool = False
    nms: bool = False
    kpt_shape: tuple[int, int] | None = None
    is_rtdetr: bool = False

    @classmethod
    def read(cls, metadata: Mapping[str, str]) -> "Stated | None":
        """None for the metadata of any other exporter."""
        imgsz = _pair(_literal(metadata, "imgsz", list))
        if imgsz is None or "task" not in metadata:
            return None
        # Older releases do not name the head, but their description has the name of the model's config.
        architecture = metadata.get("head") or metadata.get("description", "").partition(" model")[0]
        return cls(
            task=metadata["task"],
            names={key: str(name) for key, name in _literal(metadata, "names", dict).items()},
            imgsz=imgsz,
            end2end=metadata.get("end2end") == "True",
            nms=_literal(metadata, "args", dict).get("nms") is True,
            kpt_shape=_pair(_literal(metadata, "kpt_shape", list)),
            is_rtdetr="rtdetr" in architecture.lower().replace("-", ""),
        )

    @property
    def preprocessing(self) -> Settings | None:
        """The fields of `Preprocess`, but for the size. None for a task that calib does not know."""
        if self.task == "classify":
            return {"resize": "crop" if self.imgsz[0] == self.imgsz[1] else "stretch"}
        if self.is_rtdetr or self.task == "depth":
            return {"interpolation": OPENCV_BILINEAR}
        if self.task in _LETTERBOXED_TASKS:
            return {"resize": "letterbox", "fill": 114, "interpolation": OPENCV_BILINEAR}
        return None


def _literal(metadata: Mapping[str, str], key: str, kind: type) -> Any:
    """The exporter writes each value as Python prints it. One that is absent or unreadable counts as empty."""
    try:
        return kind(ast.literal_eval(metadata.get(key, "()")))
    except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        return kind()


def _pair(values: list[Any]) -> tuple[int, int] | None:
    is_pair = len(values) == 2 and all(isinstance(each, int) and each > 0 for each in values)
    return (values[0], values[1]) if is_pair else None
