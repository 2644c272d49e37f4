"""What a model and statistics add to a table: graph order, inputs, and the values behind each scale."""

import os
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, TypeAlias

from calib.errors import CalibError
from calib.files import PathLike, first_bytes
from calib.table.table import Table, origin_of

if TYPE_CHECKING:
    import onnx

    from calib.graph.model import Model
    from calib.stats.statistics import Statistics

ModelLike: TypeAlias = "PathLike | onnx.ModelProto | Model"
StatisticsLike: TypeAlias = "PathLike | Statistics"


def is_statistics(given: object) -> bool:
    """Whether it is statistics or their file, which is a zip archive. Asking must not import NumPy."""
    if isinstance(given, str | os.PathLike):
        return first_bytes(given, 4) == b"PK\3\4"
    return hasattr(given, "histograms")


@dataclass(frozen=True)
class Context:
    model: "Model | None" = None
    statistics: "Statistics | None" = None
    places: Mapping[str, int] = field(default_factory=dict)
    inputs: Collection[str] | None = None

    @classmethod
    def of(cls, model: "ModelLike | None", stats: "StatisticsLike | None") -> "Context":
        """Load what is given. The imports are slow, so each waits until it is needed."""
        loaded, statistics, order, inputs = None, None, [], None
        if stats is not None:
            from calib.stats.statistics import as_statistics

            statistics = as_statistics(stats)
            order = [tensor.name for tensor in statistics.tensors]
            inputs = {tensor.name for tensor in statistics.tensors if tensor.op == "Input"}
        if model is not None:
            from calib.graph.load import load_model

            loaded = load_model(model)
            order, inputs = list(loaded.values), {spec.name for spec in loaded.inputs}
        places = {name: place for place, name in enumerate(order)}
        return cls(loaded, statistics, places, inputs)

    def graph_key(self, name: str) -> tuple[int]:
        """Sorts names into graph order, with unknown names last, in their original order."""
        return (self.places.get(name, len(self.places)),)

    def check_covers(self, *tables: Table) -> None:
        """Refuse a model or statistics that share no tensor with these tables."""
        known = {
            "model": self.model and self.model.values,
            "statistics": self.statistics and self.statistics.histograms,
        }
        for what, names in known.items():
            if names and any(tables) and all(names.keys().isdisjoint(table) for table in tables):
                raise CalibError(
                    f"{origin_of(tables[0]).source or 'The table'} shares no tensor with the {what}. "
                    f"Give the {what} that it was made from."
                )
