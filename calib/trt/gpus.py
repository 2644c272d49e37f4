"""GPUs by name or compute capability."""

import re
from dataclasses import dataclass

from calib.errors import CalibError, did_you_mean

# Names as `_key` reduces them.
_NAMES = {
    53: "nano tx1",
    60: "p100",
    61: "p4 p40",
    62: "tx2",
    70: "v100",
    72: "xavier agxxavier xaviernx",
    75: "t4 turing",
    80: "a100 a30",
    86: "a2 a10 a10g a16 a40 rtxa2000 rtxa4000 rtxa5000 rtxa6000",
    87: "orin agxorin orinnx orinnano",
    89: "l4 l40 l40s ada",
    90: "h100 h200 gh200 hopper",
    100: "b200 gb200",
    110: "thor agxthor",
    121: "gb10 dgxspark",
}
_BY_NAME = {name: number for number, names in _NAMES.items() for name in names.split()}
_GEFORCE = {"gtx10": 61, "gtx16": 75, "rtx20": 75, "rtx30": 86, "rtx40": 89, "rtx50": 120}
_JETSONS = {53, 62, 72, 87, 110}
_IN_TENSORRT_RTX = {75, 80, 86, 89, 120, 121}


@dataclass(frozen=True)
class Arch:
    """A compute capability, held as nvcc writes it: 89 for 8.9."""

    number: int

    @property
    def capability(self) -> str:
        return f"{self.number // 10}.{self.number % 10}"

    @property
    def is_jetson(self) -> bool:
        return self.number in _JETSONS

    @property
    def has_tensorrt_rtx(self) -> bool:
        return self.number in _IN_TENSORRT_RTX

    @property
    def gencode(self) -> str:
        """Machine code for this GPU, and PTX from which later ones compile their own."""
        virtual = f"compute_{self.number}"
        return f"-gencode arch={virtual},code={self} -gencode arch={virtual},code={virtual}"

    def __str__(self) -> str:
        return f"sm_{self.number}"


def parse_arch(text: str) -> Arch:
    """The architecture of `sm_89`, `8.9`, `89`, `T4`, `Jetson AGX Orin` or `RTX 4090`."""
    key = _key(text)
    if match := re.fullmatch(r"(?:sm|compute)?([2-9]|1[0-9])\.?([0-9])[af]?", key):
        return Arch(int(match[1] + match[2]))
    # The workstation cards (RTX 4000, RTX 5000) share these numbers but not the architectures.
    if (match := re.fullmatch(r"([gr]tx\d\d)[5-9]0(?:ti|super)*", key)) and match[1] in _GEFORCE:
        return Arch(_GEFORCE[match[1]])
    if key in _BY_NAME:
        return Arch(_BY_NAME[key])
    raise CalibError(
        f"'{text}' is not a GPU that calib knows.{did_you_mean(key, _BY_NAME)} "
        "Give a name such as T4, Orin, A100 or H100, or a compute capability such as sm_89."
    )


def _key(text: str) -> str:
    return re.sub(
        r"\b(nvidia|tesla|geforce|jetson|laptop|gpu|sxm\d?|pcie|nvl|hbm\de?|\d+ ?gb)\b|[-_ ]",
        "",
        text.lower(),
    )
