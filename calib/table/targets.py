"""What each TensorRT version and target supports, as NVIDIA's documentation and parser source state it."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass
from enum import Enum

from calib.table.header import FIRST_WITHOUT_TABLES, Version, dotted, parse_version

FP8_COMPUTE_CAPABILITY = 89


class Feature(Enum):
    """A feature that not every TensorRT supports: its name in a sentence, and what to do without it."""

    TABLES = ("calibration tables", "Run: calib export MODEL TABLE -o Q.onnx")
    QDQ = ("Q/DQ nodes", "Give the float model and a table.")
    FLOAT16_SCALES = (
        "float16 scales in Q/DQ nodes",
        "Export the model without --fp16, and give --fp16 to the build instead.",
    )
    FP8 = ("FP8", "Export the model with --precision int8.")
    DLA = ("DLA on a Jetson", "Build for the GPU, or with the TensorRT that comes with JetPack.")
    QDQ_ON_DLA = (
        "Q/DQ nodes on DLA",
        "Convert it to a float model and a table: calib run Q.onnx DATA --float-model FLOAT.onnx",
    )

    def __init__(self, title: str, remedy: str) -> None:
        self.title, self.remedy = title, remedy


_IMPLICIT = {Feature.TABLES, Feature.DLA}
_EXPLICIT = {Feature.QDQ, Feature.FLOAT16_SCALES, Feature.FP8}
# From each version on: the newest opset that its parser documents (None if unknown), and its features.
_SINCE: dict[Version, tuple[int | None, set[Feature]]] = {
    (5,): (13, _IMPLICIT),
    (8,): (13, _IMPLICIT | {Feature.QDQ}),
    (8, 4): (17, _IMPLICIT | {Feature.QDQ}),
    (9,): (19, _IMPLICIT | _EXPLICIT),
    (10,): (20, _IMPLICIT | _EXPLICIT),
    (10, 2): (None, _IMPLICIT | _EXPLICIT),
    (10, 8): (None, _IMPLICIT | _EXPLICIT | {Feature.QDQ_ON_DLA}),
    (FIRST_WITHOUT_TABLES,): (None, _EXPLICIT),
    (11, 4, 1): (None, _EXPLICIT | {Feature.DLA, Feature.QDQ_ON_DLA}),
}
_RTX = (None, _EXPLICIT)


@dataclass(frozen=True)
class Release:
    """A version of TensorRT or of TensorRT-RTX, installed or not. A partial one, such as 8, means the latest 8.x."""

    version: str
    rtx: bool = False

    @property
    def major(self) -> int:
        return int(self.version.split(".")[0])

    @property
    def newest_opset(self) -> int | None:
        return self._support[0]

    @property
    def takes_tables(self) -> bool:
        """Whether it has calibrators and precision flags. The others take INT8 only as Q/DQ nodes."""
        return self.takes(Feature.TABLES)

    def takes(self, feature: Feature) -> bool:
        return feature in self._support[1]

    def refusals(self, features: Collection[Feature]) -> Iterator[tuple[str, str]]:
        """The cause and the remedy for each of `features` that this release lacks."""
        for feature in Feature:
            if feature in features and not self.takes(feature):
                yield f"{self} does not support {feature.title}.", feature.remedy

    @property
    def _support(self) -> tuple[int | None, set[Feature]]:
        if self.rtx:
            return _RTX
        version = parse_version(self.version)
        return _SINCE[max(since for since in _SINCE if since[: len(version)] <= version)]

    def __str__(self) -> str:
        return f"TensorRT{'-RTX' if self.rtx else ''} {self.version}".strip()


def requirements(*, fp8: bool, fp16: bool) -> str | None:
    """A sentence on what a Q/DQ model needs beyond TensorRT 8 and any GPU, if it needs anything."""
    if not (fp8 or fp16):
        return None
    feature = Feature.FP8 if fp8 else Feature.FLOAT16_SCALES
    first = min(since for since, (_, features) in _SINCE.items() if feature in features)
    needs = f"The model needs TensorRT {dotted(first)} or later"
    if fp8:
        return f"{needs}, and a GPU of compute capability {FP8_COMPUTE_CAPABILITY / 10} or later."
    return f"{needs}. For an earlier version, {feature.remedy[0].lower()}{feature.remedy[1:]}"
