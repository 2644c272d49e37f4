from calib.graph.model import Model
from calib.quantize.fit import require_fit
from calib.quantize.fit import warn_of_erased_scores as warn_of_erased_scores
from calib.table.table import Table


def check_reusable(table: Table, model: Model | None, remedy: str) -> None:
    if model is not None:
        require_fit(model, table, remedy)
