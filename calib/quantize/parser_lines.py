"""Table entries for the tensors that TensorRT's ONNX parser adds, such as the two reshapes around a Conv1d.

Their names hold counters that differ from version to version, so only that version's parser knows them.
"""

from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from calib.errors import CalibError, notify
from calib.graph.model import Model
from calib.graph.operators import Trait, has_trait
from calib.graph.outline import is_builder_made
from calib.graph.queries import layer_name, name_of, operand
from calib.graph.saving import save
from calib.runtime.tensorrt.bindings import import_tensorrt, release_of
from calib.runtime.tensorrt.network import parsed
from calib.table.header import dotted, parse_header, parse_version
from calib.table.table import Table
from calib.text import counted

_RESHAPING = ("SHUFFLE", "SQUEEZE", "UNSQUEEZE")


def with_parser_lines(table: Table, network: Any) -> Table:
    """`table`, with a line for each parser-made tensor that only reshapes a tensor that has a line."""
    scales = dict(table.items())
    for layer in map(network.get_layer, range(network.num_layers)):
        if layer.type.name in _RESHAPING and is_builder_made(layer.name):
            source, result = layer.get_input(0).name, layer.get_output(0).name
            if source in scales and is_builder_made(result):
                scales.setdefault(result, scales[source])
            # The parser gives the node's name to its last tensor, so the one before it is the parser's own.
            elif result in scales and not is_builder_made(result):
                scales.setdefault(source, scales[result])
    return Table(scales, table.header) if len(scales) > len(table) else table


def wrapped_layers(table: Table, model: Model) -> list[str]:
    """The 1-D convolutions that the table is meant to cover, unless it has the parser's tensors for them too."""
    layers = [
        layer_name(node)
        for node in model.ir.graph
        if has_trait(node, Trait.CONVOLUTION)
        and len(operand(node, 1).shape or ()) == 3
        and name_of(operand(node, 0)) in table
    ]
    reshapes = sum("[Shuffle]" in name or "unsqueezeTensor" in name for name in table)
    return layers if reshapes < len(layers) else []


def completed(table: Table, model: Model) -> Table:
    """`table` with the parser's lines, if a layer needs them and the TensorRT of its header is installed."""
    if not (layers := wrapped_layers(table, model)):
        return table
    with suppress(CalibError), TemporaryDirectory(prefix="calib-") as folder:
        trt = import_tensorrt("The parser's lines", rtx=False)
        if parse_header(table.header).version == parse_version(release_of(trt).version):
            if model.path is None:
                save(model.ir, Path(folder, "model.onnx"))
            with parsed(trt, model.path or Path(folder, "model.onnx"), model.name) as (_, network):
                return with_parser_lines(table, network)
    notify(
        f"{model.name} has {counted(len(layers), '1-D convolution')}, around which TensorRT's parser adds "
        "tensors whose names depend on its version, so the table has no scales for them. `calib build` adds "
        "those."
    )
    return table


def requirements_of(table: Table, model: Model) -> str:
    """Which TensorRT takes the table as it is, and what it takes for its layers to run as they were simulated."""
    version = parse_header(table.header).version
    named = f"TensorRT {dotted(version)}" if version else "an early TensorRT"
    sentence = f"It is for {named}, on the GPU or DLA, and `calib build` adapts it to other versions."
    if layers := wrapped_layers(table, model):
        sentence += (
            f" INT8 in its {counted(len(layers), '1-D convolution')} needs `calib build` or the commands that it "
            "prints: given the table itself, trtexec and DeepStream probably use float there."
        )
    return sentence
