"""Opens a model together with its data, which a PyTorch module needs as the example for its export."""

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import chain
from pathlib import Path
from typing import Any

from calib.data.batch_stream import BatchStream, DataLike, as_stream
from calib.data.dataset import Dataset
from calib.data.preprocess import Preprocess
from calib.data.splitting import LABEL_KEYS
from calib.errors import CalibError
from calib.files import PathLike
from calib.graph.load import ModelLike, load_model
from calib.graph.model import Model
from calib.graph.plugins import Plugins
from calib.graph.saving import save, to_proto
from calib.graph.torch_module import TorchModule, export_module, is_module
from calib.outputs import EXPORTED_MODEL, check_outputs


def model_and_dataset(model: ModelLike, data: DataLike, plugins: Plugins = ()) -> tuple[Model, Dataset]:
    """The dataset is not yet fitted to the model's inputs. Use it in place of `data`, which may be a generator."""
    if is_module(model):
        batch, data = _first_batch(data)
        model = to_proto(export_module(model, batch, LABEL_KEYS))
    dataset = as_stream(data).data
    return load_model(model, plugins), dataset


def to_onnx(
    module: TorchModule, data: DataLike, path: PathLike, *, outputs: Sequence[str] | None = None
) -> Path:
    """Export a PyTorch module to the same float ONNX model that `collect` and `tune` make of it.

    A table names this model's tensors, so it is the one to give to `export` and to TensorRT.

    Args:
        module: A `torch.nn.Module`, such as a Hugging Face model as loaded. A decoder is exported without its cache.
        data: As for `collect`. Its first batch is the example input for the export.
        path: The file to write. Weights of over 2 GB go to `path` + ".data".
        outputs: The outputs to keep, by their keys or fields in the module's result, or their places in a tuple,
            as in `["logits"]` or `["0"]`. The default is every tensor.
    Returns:
        The path of the model.
    Example:
        calib.to_onnx(module, loader, "model.onnx")
    """
    if not is_module(module):
        raise CalibError(
            f"A {type(module).__name__} is not a torch.nn.Module, so there is nothing to export."
        )
    check_outputs([(path, EXPORTED_MODEL)])
    wanted = [outputs] if isinstance(outputs, str) else [str(name) for name in outputs or ()]
    save(export_module(module, _first_batch(data)[0], LABEL_KEYS, wanted), path, EXPORTED_MODEL)
    return Path(path)


def _first_batch(data: DataLike) -> tuple[Any, DataLike]:
    """The first batch, and the data to use from now on, which still includes that batch."""
    if isinstance(data, Mapping) or hasattr(data, "__array__"):
        return data, data
    if isinstance(data, Iterable) and not isinstance(data, BatchStream | str):
        batches = iter(data)
        if (first := next(batches, None)) is None:
            raise CalibError("The data is empty, and a module cannot be exported without an example.")
        data = chain([first], batches) if isinstance(data, Iterator) else data
        if not isinstance(first, str | os.PathLike):
            return first, data
    stream = as_stream(data)
    preprocess = stream.data.feeder.preprocess
    if isinstance(preprocess, Preprocess) and (preprocess.resize == "fit" or not preprocess.size):
        raise CalibError(
            "A module is exported for one size of image, which the preprocessing does not give. State it, as in "
            "Preprocess.preset('imagenet', size=224) or Preprocess.read(config, resize='stretch', size=800)."
        )
    example = stream.for_inputs(())
    example.next()
    return example.batch, stream
