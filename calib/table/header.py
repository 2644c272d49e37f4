"""A table's first line, which says which TensorRT and which calibrator it is for."""

import re
import struct
from dataclasses import dataclass

from calib.errors import CalibError

DEFAULT_VERSION = "10.3.0"
ENTROPY = "EntropyCalibration"
ENTROPY2 = "EntropyCalibration2"
MINMAX = "MinMaxCalibration"
LEGACY = "LegacyCalibration"
FIRST_WITHOUT_TABLES = 11
JETPACK_IS_NOT_TENSORRT = (
    "If that is JetPack's number, give its TensorRT's: 8.5 for JetPack 5.1, 8.6 for 6.0, 10.3 for 6.1 and 6.2, "
    "or 10.16 for 7.2."
)

CALIBRATORS = {
    ENTROPY: "the first entropy calibrator (IInt8EntropyCalibrator)",
    ENTROPY2: "the second entropy calibrator (IInt8EntropyCalibrator2)",
    MINMAX: "the min/max calibrator (IInt8MinMaxCalibrator)",
    LEGACY: "the legacy calibrator (IInt8LegacyCalibrator)",
}

_VERSIONED = re.compile(r"TRT-([0-9]{4,6})-(\w+)", re.ASCII)
_LEGACY = re.compile(r"0 ?([0-9a-f]{16}|0) ?([0-9a-f]{16}|0)", re.IGNORECASE)

Version = tuple[int, ...]


@dataclass(frozen=True)
class Header:
    algorithm: str
    version: Version | None = None
    cutoff: float | None = None
    quantile: float | None = None

    def describe(self) -> str:
        """The header in words."""
        calibrator = CALIBRATORS.get(self.algorithm, f"an unknown calibrator ({self.algorithm})")
        if self.version is not None:
            return f"TensorRT {dotted(self.version)}, {calibrator}"
        if self.quantile is not None:
            return f"{calibrator}, regression cutoff {self.cutoff:g}, quantile {self.quantile:.8g}"
        return f"an early TensorRT, {calibrator}"


def is_header(line: str) -> bool:
    return line == "1" or bool(_VERSIONED.fullmatch(line) or _LEGACY.fullmatch(line))


def parse_header(line: str) -> Header:
    if line == "1":
        return Header(ENTROPY)
    if match := _VERSIONED.fullmatch(line):
        return Header(match[2], _split_version(int(match[1])))
    if match := _LEGACY.fullmatch(line):
        cutoff, quantile = struct.unpack(">2d", bytes.fromhex(match[1].zfill(16) + match[2].zfill(16)))
        return Header(LEGACY, cutoff=cutoff, quantile=quantile)
    raise CalibError(f"'{line[:80]}' is not a table's header. Give one such as {make_header()}.")


def make_header(trt_version: str = DEFAULT_VERSION, algorithm: str = ENTROPY2) -> str:
    """The header line for a version such as 8.6, 8.6.1.6 or 8601, and an algorithm such as entropy2."""
    major, minor, patch = (*parse_version(trt_version), 0, 0)[:3]
    if major >= FIRST_WITHOUT_TABLES:
        raise CalibError(
            f"TensorRT {trt_version} reads no calibration tables. "
            "Leave the version out, and turn the table into a Q/DQ model with `calib export`."
        )
    number = major * (10000 if major >= 10 else 1000) + minor * 100 + patch
    return f"TRT-{number}-{_algorithm_named(algorithm)}"


def parse_version(text: str) -> Version:
    """Major, minor and patch, or as many of them as `text` gives."""
    text = str(text).strip().lower().removeprefix("v")
    version: Version = (0,)
    if re.fullmatch(r"[0-9]{4,6}", text):
        version = _split_version(int(text))
    elif match := re.fullmatch(r"([0-9]{1,2}(?:\.[0-9]{1,2}){0,2})(?:\.[0-9]+)?(?:[.+-][a-z].*)?", text):
        version = tuple(map(int, match[1].split(".")))
    if re.fullmatch(r"4\.\d(\.\d)?|6\.[12](\.[1-9])?", text):
        raise CalibError(f"'{text}' is no TensorRT version that calib supports. {JETPACK_IS_NOT_TENSORRT}")
    # Before 10, the header has one digit for the minor version.
    if version[0] < 5 or (version[0] < 10 and version[1:2] > (9,)):
        raise CalibError(f"'{text}' is not a TensorRT version from 5 on. Give one such as 8.6.1 or 10.3.")
    return version


def dotted(version: Version) -> str:
    return ".".join(map(str, version))


def _split_version(number: int) -> Version:
    major, rest = divmod(number, 10000 if number >= 100000 else 1000)
    return (major, *divmod(rest, 100))


def _algorithm_named(name: str) -> str:
    short = re.sub(r"iint8|calibrat(ion|or)|[-_ /]", "", name.lower())
    algorithm = {"entropy": ENTROPY, "entropy1": ENTROPY, "entropy2": ENTROPY2, "minmax": MINMAX}.get(short)
    if algorithm is None:
        raise CalibError(
            f"'{name}' is not an algorithm for a header. Choose {ENTROPY2}, {ENTROPY} or {MINMAX}."
        )
    return algorithm
