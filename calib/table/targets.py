"""What each TensorRT version and target supports, as NVIDIA's documentation and parser source state it."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass
from enum import Enum

from calib.errors import warn
from calib.table.header import FIRST_WITHOUT_TABLES, JETPACK_IS_NOT_TENSORRT, Version, dotted, parse_version

FP8_COMPUTE_CAPABILITY = 89


class Feature(Enum):
    """A feature that not every TensorRT supports: its name in a sentence, and what to do without it."""

    TABLES = ("calibration tables", "Put the table's scales into a Q/DQ model with `calib export`.")
    QDQ = ("Q/DQ nodes", "Give the float model and a table.")
    FLOAT16_SCALES = (
        "float16 scales in Q/DQ nodes",
        "Export the model in float32, and allow FP16 in the build instead.",
    )
    FP8 = ("FP8", "Export the model in INT8.")
    # Without these three, a model builds but is slow.
    INT8_ATTENTION = ("fused INT8 attention", "Leave attention in float, or use TensorRT 8.6 or later.")
    FP8_CONVOLUTIONS = ("FP8 convolutions", "Use INT8, or TensorRT 10.2 or later.")
    FP8_ATTENTION_ON_ADA = ("fused FP8 attention on Ada GPUs", "Use TensorRT 10.6 or later.")
    DLA = ("DLA on a Jetson", "Build for the GPU, or with the TensorRT that comes with JetPack.")
    QDQ_ON_DLA = (
        "Q/DQ nodes on DLA",
        "Convert it to a float model and a table, with `calib run --float-model`.",
    )

    def __init__(self, title: str, remedy: str) -> None:
        self.title, self.remedy = title, remedy


# The version in which each feature came, then the one in which it went, and so on.
_TURNS: dict[Feature, list[Version]] = {
    Feature.TABLES: [(5,), (FIRST_WITHOUT_TABLES,)],
    Feature.QDQ: [(8,)],
    Feature.FLOAT16_SCALES: [(9,)],
    Feature.FP8: [(10,)],
    Feature.INT8_ATTENTION: [(8, 6)],
    Feature.FP8_CONVOLUTIONS: [(10, 2)],
    Feature.FP8_ATTENTION_ON_ADA: [(10, 6)],
    Feature.DLA: [(5,), (11,), (11, 4, 1), (11, 5)],
    Feature.QDQ_ON_DLA: [(10, 8), (11,), (11, 4, 1), (11, 5)],
}
_NOT_IN_RTX = {Feature.TABLES, Feature.DLA, Feature.QDQ_ON_DLA}
# From each version on, the newest opset that its parser documents, or None if that is unknown.
_NEWEST_OPSET: dict[Version, int | None] = {(5,): 13, (8, 4): 17, (9,): 19, (10,): 20, (10, 2): None}


@dataclass(frozen=True)
class Release:
    """A version of TensorRT or of TensorRT-RTX, installed or not. A partial one, such as 8, means the latest 8.x."""

    version: str
    rtx: bool = False

    @classmethod
    def named(cls, version: str) -> "Release":
        """The TensorRT that a user names, who may have given JetPack's number by mistake."""
        release = cls(dotted(parse_version(version)))
        if release.major < 8:
            warn(f"{release} is from 2020 or before. {JETPACK_IS_NOT_TENSORRT}")
        return release

    @property
    def major(self) -> int:
        return int(self.version.split(".")[0])

    @property
    def newest_opset(self) -> int | None:
        return _NEWEST_OPSET[max(filter(self.has_reached, _NEWEST_OPSET))]

    @property
    def takes_tables(self) -> bool:
        """Whether it has calibrators and precision flags. The others take INT8 only as Q/DQ nodes."""
        return self.takes(Feature.TABLES)

    def takes(self, feature: Feature) -> bool:
        if self.rtx:
            return feature not in _NOT_IN_RTX
        return sum(map(self.has_reached, _TURNS[feature])) % 2 == 1

    def refusals(self, features: Collection[Feature]) -> Iterator[tuple[str, str]]:
        """The cause and the remedy for each of `features` that this release lacks."""
        for feature in Feature:
            if feature in features and not self.takes(feature):
                yield f"{self} does not support {feature.title}.", feature.remedy

    def has_reached(self, other: Version) -> bool:
        """TensorRT-RTX has its own numbers, and counts as later than any TensorRT."""
        version = () if self.rtx else parse_version(self.version)
        return other[: len(version)] <= version

    def __str__(self) -> str:
        return f"TensorRT{'-RTX' if self.rtx else ''} {self.version}".strip()


def requirements(*, fp8: bool, fp16: bool) -> str | None:
    """A sentence on what a Q/DQ model needs beyond TensorRT 8 and any GPU, if it needs anything."""
    if not (fp8 or fp16):
        return None
    feature = Feature.FP8 if fp8 else Feature.FLOAT16_SCALES
    needs = f"The model needs TensorRT {dotted(_TURNS[feature][0])} or later"
    if fp8:
        return (
            f"{needs} ({dotted(_TURNS[Feature.FP8_CONVOLUTIONS][0])} for convolutions), "
            f"and a GPU of compute capability {FP8_COMPUTE_CAPABILITY / 10} or later."
        )
    return f"{needs}. For an earlier version, {feature.remedy[0].lower()}{feature.remedy[1:]}"
