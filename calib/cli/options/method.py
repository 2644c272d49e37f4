"""How ranges are chosen, and what the table's header says."""
# ruff: noqa: RUF009 (the calls make dataclass fields)

from dataclasses import dataclass
from typing import TYPE_CHECKING

from calib.cli.options.groups import flags_of
from calib.errors import CalibError

if TYPE_CHECKING:
    from calib.stats.methods.method import Method
    from calib.stats.statistics import Statistics
    from calib.table.table import Table

_flag = flags_of("Method")


@dataclass(frozen=True)
class MethodOptions:
    method: str | None = _flag(
        "How to choose the ranges: entropy (the default, as in TensorRT), minmax, percentile, mse or minkowski. "
        "calib run also has auto, which measures the effect on the model's outputs and is recommended."
    )
    percentile: float | None = _flag("The percentile for --method percentile. Default: 99.99.")
    p: float | None = _flag("The power of the error for --method minkowski. Default: 3.")
    exclude: list[str] | None = _flag(
        "Keep tensors in float, by name, operator or wildcard. Can be repeated."
    )
    quantize_head: bool = _flag("Also quantize a detector's box decoding, which is left in float.", False)
    algorithm: str = _flag("The calibrator to name in the table's header.", "EntropyCalibration2")
    trt_version: str = _flag("The TensorRT version to name in the table's header.", "10.3.0")

    @property
    def is_auto(self) -> bool:
        return (self.method or "").lower() == "auto"

    def checked(self) -> "Method":
        """The method, checked before the run starts. `--percentile` and `--p` imply their method."""
        from calib.stats.methods.method import Method
        from calib.table.header import make_header

        make_header(self.trt_version, self.algorithm)
        settings = {flag: value for flag in ("percentile", "p") if (value := getattr(self, flag)) is not None}
        owners = {flag: "minkowski" if flag == "p" else flag for flag in settings}
        method = Method((self.method or next(iter(owners.values()), "entropy")).lower(), **settings)
        for flag, owner in owners.items():
            if owner != method.name:
                raise CalibError(
                    f"--{flag} has no effect on {method.name}. Pass --method {owner}, or leave it out."
                )
        return method

    def table(self, statistics: "Statistics") -> "Table":
        method = self.checked()
        return statistics.table(
            method.name,
            percentile=method.percentile,
            p=method.p,
            exclude=self.exclude or (),
            quantize_head=self.quantize_head,
            algorithm=self.algorithm,
            trt_version=self.trt_version,
        )
