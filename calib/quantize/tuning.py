"""`Tuning`: what `tune` found, and how it got there."""

import copy
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from calib.data.sample import Sample
from calib.quantize.qdq_model import QdqModel
from calib.table.table import Table
from calib.text import counted, notebook_html

if TYPE_CHECKING:
    import pandas as pd


@dataclass(frozen=True, eq=False)
class Tuning:
    """`table` is for TensorRT 10 and DLA, with the float model. `model` is the Q/DQ model, with fitted weights."""

    table: Table
    model: QdqModel
    _figures: Mapping[str, Any] = field(repr=False)
    _held_out: Sequence[Sample] = field(repr=False)

    @property
    def sqnr_db(self) -> float:
        """The SQNR of `model`, on the held-out samples."""
        return float(self._figures["sqnr_db"])

    def to_dict(self) -> dict[str, Any]:
        """Returns what `calib tune --format json` prints, less the paths."""
        return copy.deepcopy(dict(self._figures))

    def to_frame(self) -> "pd.DataFrame":
        """Returns one row per step, with its SQNR, whether it was kept, and whether it needs the Q/DQ model."""
        import pandas as pd

        return pd.DataFrame(self._figures["steps"]).set_index("step")

    def __repr__(self) -> str:
        return f"<{self._title()}>"

    def _repr_html_(self) -> str:
        return notebook_html(self._title(), self.to_frame())

    def _title(self) -> str:
        return (
            f"Tuning to {self.sqnr_db:.1f} dB, with {counted(len(self.model.float_layers), 'layer')} in float"
        )
