"""The model, and how its table or its Q/DQ version is made."""
# ruff: noqa: RUF009 (the calls make dataclass fields)

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from calib.cli.options.groups import flags_of
from calib.table.header import DEFAULT_VERSION, ENTROPY2

FloatModel = Annotated[Path, Argument(metavar="MODEL", help="The float ONNX model.")]
ExcludeLayers = Annotated[
    list[str] | None,
    Option(metavar="PATTERN", help="Keep layers in float, by name, operator or wildcard. Can be repeated."),
]
MaxFloat = Annotated[
    int | None,
    Option(
        min=0,
        help="Leave up to this many layers in float, for the most accuracy. Default: the fewest that give a good "
        "result, with up to a third of the work. With 0, even a poor result is written.",
    ),
]
Sensitivity = Annotated[
    bool, Option("--sensitivity", help="Also rank the layers by the error that each one causes.")
]
_flag = flags_of("Method")


@dataclass(frozen=True)
class MethodOptions:
    method: str | None = _flag(
        "How to choose the ranges. calib run's default, auto, measures their effect on the outputs. "
        "The plain rules are entropy (TensorRT's), minmax, percentile, mse and minkowski."
    )
    percentile: float | None = _flag("The percentile for --method percentile. Default: 99.99.")
    p: float | None = _flag("The power of the error for --method minkowski. Default: 3.")
    exclude: list[str] | None = _flag("Keep layers in float, by name, operator or wildcard. Can be repeated.")
    quantize_head: bool = _flag("Also quantize a detector's box decoding, which is left in float.", False)
    algorithm: str = _flag("The calibrator to name in the table's header.", ENTROPY2)
    trt_version: str = _flag("The TensorRT version to name in the table's header.", DEFAULT_VERSION)

    def arguments(self) -> dict[str, Any]:
        return vars(self) | {"exclude": self.exclude or ()}
