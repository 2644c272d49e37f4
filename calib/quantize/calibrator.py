"""`Int8EntropyCalibrator`, which calibrates by itself or serves as TensorRT's calibrator."""

from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from calib.data.batch_stream import BatchStream, DataLike, as_stream
from calib.data.dataset import Dataset
from calib.data.model_and_data import model_and_dataset
from calib.errors import CalibError, notify
from calib.files import PathLike
from calib.graph.inputs import InputSpec
from calib.graph.load import ModelLike, load_model
from calib.graph.model import Model
from calib.graph.plugins import Plugins
from calib.graph.torch_module import is_module
from calib.outputs import check_outputs
from calib.quantize.fit import require_fit, warn_of_erased_scores
from calib.quantize.parser_lines import with_parser_lines
from calib.runtime.tensorrt.batches import full_batches, inputs_of
from calib.runtime.tensorrt.bindings import import_tensorrt, release_of
from calib.runtime.tensorrt.callbacks import algorithm_of, feeding, serving
from calib.runtime.tensorrt.network import network_layers_to_pin
from calib.table.header import ENTROPY2, make_header, parse_header
from calib.table.table import TABLE, Table
from calib.text import counted, some

_REPLACE = "Choose another table_path, or pass read_cache=False to replace it."


class Int8EntropyCalibrator:
    """An entropy calibrator that runs by itself, or inside a TensorRT 8 to 10 build.

    Args:
        stream: A `BatchStream`, or any data that one takes. It may be None if `table_path` exists.
        first_batch: The index of the batch to start at.
        table_path: The calibration cache to write.
        read_cache: Whether to use the cache at `table_path`, if it exists, instead of calibrating.

    Example:
        table = calib.Int8EntropyCalibrator(stream, table_path="model.cache").calibrate("model.onnx")
    """

    def __init__(
        self,
        stream: DataLike | None = None,
        first_batch: int = 0,
        table_path: PathLike | None = None,
        read_cache: bool = True,
    ) -> None:
        self._data = stream
        self._first_batch, self._table_path, self._read_cache = first_batch, table_path, read_cache
        self._model: Model | None = None

    def calibrate(
        self, model: ModelLike, *, method: str = "auto", plugins: Plugins = (), **options: Any
    ) -> Table:
        """Returns the table of `model`. This needs neither TensorRT nor a GPU.

        Each tensor keeps entropy's range, unless that measurably harms the model's outputs. If even the best table
        is poor, that is an error.

        Args:
            model: A float ONNX model or its path, or a `torch.nn.Module`.
            method: `entropy` gives TensorRT's rule alone, unmeasured.
            plugins: References for the model's plugin nodes, as functions or files.
            options: Further arguments of `calib.calibrate`, such as `device` or `max_float`.
        """
        # Imported late, since serving a table does not need it.
        from calib.quantize.calibrate import calibrate

        if is_module(model) and self._data is not None:
            model, self._data = model_and_dataset(model, self._data, plugins)
        self._model = loaded = load_model(model, plugins)
        if (table := self._existing_table(loaded)) is not None:
            if method == "auto" and not options.get("match_tensorrt") and options.get("max_float") != 0:
                self._check_current(table, loaded, options)
            return table
        dataset = self._dataset_for(loaded.inputs)
        # None lets an option such as `match_tensorrt` imply its method.
        named = None if method == "auto" else method
        result = calibrate(loaded, dataset, self._table_path, method=named, prefer_entropy=True, **options)
        if not result.passed:
            raise CalibError(" ".join([*result.missed, str(result.verdict)]))
        assert result.table is not None
        return result.table

    def _check_current(self, table: Table, model: Model, options: Mapping[str, Any]) -> None:
        """A cache does not say which weights it is for, but a few samples show whether it still serves."""
        from calib.judge.rules import Rules
        from calib.quantize.tables import ruins

        # Whatever is read from an iterator would be missing later.
        if not isinstance(self._data, BatchStream | Dataset | np.ndarray | list | dict):
            return
        dataset = as_stream(self._data).data.for_model(model)
        reading, where = (
            {name: options[name] for name in names if name in options}
            for names in (("task", "confidence", "decode"), ("device", "threads", "memory"))
        )
        if dataset.count and ruins(table, model, dataset, Rules(**reading), **where):
            raise CalibError(
                f"{self._table_path} ruins {model.name}, so it may be for older weights. {_REPLACE}"
            )

    def tensorrt(self, model: Any = None, *, algorithm: str | None = None) -> Any:
        """Returns a calibrator for `config.int8_calibrator`. Build inside `with` it, so that errors are raised.

        Args:
            model: An ONNX model or an `INetworkDefinition`, which gives the batches their shape and type.
                The default is the model that was last calibrated.
            algorithm: entropy2, entropy or minmax. The default is that of the existing table, or entropy2.
        """
        trt = import_tensorrt("Int8EntropyCalibrator.tensorrt()")
        if not (release := release_of(trt)).takes_tables:
            raise CalibError(
                f"{release} has no calibrators, and takes INT8 only as Q/DQ nodes. Make the table with "
                "calibrate(model), then parse the model that calib.export(model, table, 'q.onnx') writes; "
                "or run `calib build MODEL TABLE -o ENGINE`."
            )
        if algorithm is not None:
            algorithm = parse_header(make_header(algorithm=algorithm)).algorithm
        loaded, inputs = self._model_and_inputs(model)
        if (table := self._existing_table(loaded)) is not None:
            complete = with_parser_lines(table, model) if hasattr(model, "get_layer") else table
            _tell_of_float_layers(complete, loaded or model)
            return serving(trt, complete, algorithm or algorithm_of(table))
        batches = partial(full_batches, self._dataset_for(inputs))
        return feeding(trt, batches, self._save, algorithm or ENTROPY2)

    def _model_and_inputs(self, given: Any) -> tuple[Model | None, tuple[InputSpec, ...]]:
        if hasattr(given, "get_input"):
            return None, inputs_of(given)
        model = self._model if given is None else load_model(given)
        return model, () if model is None else model.inputs

    def _existing_table(self, model: Model | None) -> Table | None:
        if not (self._read_cache and self._table_path and Path(self._table_path).exists()):
            return None
        table = Table.read(self._table_path)
        if not table:
            raise CalibError(f"{self._table_path} holds no tensors. {_REPLACE}")
        if model is not None:
            require_fit(model, table, _REPLACE)
            warn_of_erased_scores(table, model)
        notify(
            f"Reusing {self._table_path}, with {counted(len(table), 'tensor')}. "
            "Pass read_cache=False to calibrate again."
        )
        return table

    def _dataset_for(self, inputs: tuple[InputSpec, ...]) -> Dataset:
        """The caller's stream stays where it is. Raises if the table could not be written."""
        if self._data is None:
            if self._read_cache and self._table_path:
                raise CalibError(
                    f"{self._table_path}: no such file. Check the path, or give a stream to make it from."
                )
            raise CalibError(
                "There is nothing to calibrate on. Give a stream, or an existing table with read_cache."
            )
        check_outputs([(self._table_path, TABLE)])
        self._data = as_stream(self._data)  # Only now: opening a generator takes its first batch.
        stream = self._data.for_inputs(inputs)
        stream.reset(self._first_batch or stream.first_batch)
        return stream.data

    def _save(self, table: Table) -> None:
        if self._table_path is not None:
            table.write(self._table_path)


def _tell_of_float_layers(table: Table, model: Any) -> None:
    """`model` is a `Model` or an `INetworkDefinition`. Without either, nothing shows which lines are missing."""
    if isinstance(model, Model):
        from calib.quantize.tables import layers_to_pin

        layers = layers_to_pin(model, table)
    else:
        layers = network_layers_to_pin(model, table) if hasattr(model, "get_layer") else []
    if layers:
        notify(
            f"The table leaves {counted(len(layers), 'layer')} in float: {some(layers, 3)}. Set BuilderFlag.FP16 too, "
            "or they run in FP32 and never on DLA. `calib build` does that, and also pins their precision."
        )
