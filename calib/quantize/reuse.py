"""Checks that an existing table can be used for a model."""

from calib.audit.rules.graph import unknown_names
from calib.audit.rules.head import check_head
from calib.errors import CalibError, warn
from calib.graph.model import Model
from calib.table.scale import is_usable
from calib.table.table import Table, origin_of
from calib.text import counted, some


def check_reusable(table: Table, model: Model | None, remedy: str) -> None:
    """Refuse a table that plainly belongs to another model, and warn of one that may not fit."""
    source = origin_of(table).source
    if not table:
        raise CalibError(f"{source} holds no tensors. {remedy}")
    if unusable := [name for name, scale in table.items() if not is_usable(scale)]:
        warn(f"{source}: TensorRT may refuse the scale of {some(unusable, 3)}. `calib lint` says why.")
    if model is None:
        return
    unknown, builder_made = unknown_names(table, model)
    known = len(table) - len(unknown) - len(builder_made)
    if len(unknown) > known or not known:
        raise CalibError(
            f"{source} belongs to another model: {model.name} has no {some(unknown or builder_made, 3)}. {remedy}"
        )
    # A deeper network of the same family holds all of a shallower one's names, so this cannot be refused.
    covered = sum(name in table for name in model.activations)
    if 2 * covered < len(model.activations):
        warn(
            f"{source} covers only {covered:,} of the {counted(len(model.activations), 'tensor')} in "
            f"{model.name}. Check that it was made for this model."
        )


def warn_of_erased_scores(table: Table, model: Model) -> None:
    """For a table that TensorRT will read as a cache. An export leaves a detector's head in float by itself."""
    for finding in check_head(table, model):
        warn(f"{origin_of(table).source}: {finding.message} {finding.remedy}")
