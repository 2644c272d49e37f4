"""Flags that several commands share.

A command decorated with `with_groups` takes a group of them as one parameter, such as `source: StreamOptions`.
"""
# ruff: noqa: RUF009 (the calls make dataclass fields)

import re
from collections.abc import Callable, Sequence
from dataclasses import Field, dataclass, field, fields, is_dataclass
from functools import wraps
from inspect import Parameter, Signature, signature
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

from calib.errors import CalibError
from calib.judge.gates import Gates
from calib.table.header import DEFAULT_VERSION, ENTROPY2
from calib.usercode import files_behind, load_function

if TYPE_CHECKING:
    from calib.data.batch_stream import BatchStream
    from calib.data.preprocess import PreprocessLike

DATA_HELP = (
    "The samples: folders, list files, wildcards, images, Netpbm streams (- for standard input), .npy or .npz "
    "files, an Ultralytics data.yaml, or text files with --tokenizer."
)
_EXCLUDE_HELP = "Keep layers in float, by name, operator or wildcard. Can be repeated."

DataArgument = Annotated[list[str], Argument(metavar="DATA...", help=DATA_HELP)]
FloatModel = Annotated[Path, Argument(metavar="MODEL", help="The float ONNX model.")]
ExcludeLayers = Annotated[list[str] | None, Option(metavar="PATTERN", help=_EXCLUDE_HELP)]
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


def _flags_of(panel: str) -> Callable[..., Any]:
    """Makes the fields of a group, which --help lists under `panel`. Further keywords go to `typer.Option`."""
    return lambda help, default=None, **more: field(
        default=default, metadata={"help": help, "rich_help_panel": panel, **more}
    )


def with_groups(command: Callable[..., None]) -> Callable[..., None]:
    """Show Typer each field of a dataclass parameter as a flag, and pass the command the dataclass."""
    own = signature(command).parameters
    groups: dict[str, Any] = {name: p.annotation for name, p in own.items() if is_dataclass(p.annotation)}

    @wraps(command)
    def regrouped(**values: Any) -> None:
        for name, group in groups.items():
            values[name] = group(**{each.name: values.pop(each.name) for each in fields(group)})
        command(**values)

    flat = [each.replace(kind=each.KEYWORD_ONLY) for name, each in own.items() if name not in groups]
    flat += (_as_flag(each) for group in groups.values() for each in fields(group))
    regrouped.__signature__ = Signature(flat)  # type: ignore[attr-defined]
    regrouped.__annotations__ = {each.name: each.annotation for each in flat}
    return regrouped


def _as_flag(each: Field[Any]) -> Parameter:
    option = Option(f"--{each.name.replace('_', '-')}", **each.metadata)
    return Parameter(
        each.name, Parameter.KEYWORD_ONLY, default=each.default, annotation=Annotated[each.type, option]
    )


_preprocessing = _flags_of("Preprocessing")
_data = _flags_of("Data")
_method = _flags_of("Method")
_scoring = _flags_of("Scoring")
_execution = _flags_of("Execution")


@dataclass(frozen=True)
class PreprocessingOptions:
    preset: str | None = _preprocessing(
        "ssd, imagenet, yolo, unit (0-1) or raw (0-255). Default: what an Ultralytics model states."
    )
    divide: str | None = _preprocessing("Pixels become (x / divide - mean) / std. Default: 255.", metavar="N")
    mean: str | None = _preprocessing(
        "The mean to subtract: one number, or one per channel.", metavar="N[,N,N]"
    )
    std: str | None = _preprocessing(
        "The standard deviation: one number, or one per channel.", metavar="N[,N,N]"
    )
    bgr: bool = _preprocessing("Feed the channels in BGR order instead of RGB.", False)
    resize: str | None = _preprocessing(
        "How to fit an image: stretch, crop, letterbox, letterbox-corner or fit."
    )
    size: str | None = _preprocessing("The input size, if the model's is dynamic.", metavar="HxW")
    interpolation: str | None = _preprocessing(
        "The resize filter: bilinear-opencv, or Pillow's, such as bicubic."
    )
    preprocess: str | None = _preprocessing(
        "A Hugging Face, timm or DeepStream config, or a file.py:function to run."
    )

    def preprocessing(self) -> "PreprocessLike | None":
        from calib.data.preprocess import Preprocess

        numbers = {
            name: _numbers(name, text) for name in ("divide", "mean", "std") if (text := getattr(self, name))
        }
        size = self.size and _size(self.size)
        geometry = {"bgr": self.bgr, "resize": self.resize, "size": size, "interpolation": self.interpolation}
        changes: dict[str, Any] = numbers | {name: value for name, value in geometry.items() if value}
        if self.preprocess and self.preset:
            raise CalibError("--preprocess and --preset cannot be used together. Leave one out.")
        if self.preprocess and re.search(r"\.py(:|$)", self.preprocess):
            if changes:
                flag = next(iter(changes))
                raise CalibError(f"--{flag} has no effect on a --preprocess function. Leave it out.")
            return load_function(self.preprocess)
        if self.preprocess:
            return Preprocess.read(self.preprocess, **changes)
        if self.preset:
            return Preprocess.preset(self.preset.lower(), **changes)
        # A size or a channel order does not imply a normalisation, so the model must state one.
        return Preprocess(**changes) if numbers else changes or None


@dataclass(frozen=True)
class StreamOptions(PreprocessingOptions):
    datadir: list[Path] | None = _data("Also look in this folder for the files in a list. Can be repeated.")
    tokenizer: Path | None = _data("Read the data as text, with this tokenizer.json or model folder.")
    column: list[str] | None = _data(
        "The CSV column with the file names or the text, by title or number. Repeat it for pairs of texts."
    )
    label_column: str | None = _data("The CSV column with the labels, by title or number.")
    samples: int | None = _data("Use only this many samples, spread evenly over the data.", min=1)
    batch_size: int | None = _data("The number of samples in a batch.", min=1)
    max_batches: int | None = _data("Stop after this many batches.", min=1)
    first_batch: int = _data("Start at this batch, counting from 0.", 0, min=0)
    skip_bad: bool = _data("Skip and list the samples that cannot be read or run.", False)

    def open(self, data: Sequence[str], shard: tuple[int, int] = (0, 1)) -> "BatchStream":
        from calib.data.batch_stream import BatchStream

        return BatchStream(
            list(data),
            self.batch_size,
            self.max_batches,
            preprocess=self.preprocessing(),
            datadir=self.datadir or (),
            samples=self.samples,
            first_batch=self.first_batch,
            skip_bad=self.skip_bad,
            tokenizer=self.tokenizer,
            column=self.column or (),
            label_column=self.label_column,
            shard=shard,
        )


@dataclass(frozen=True)
class MethodOptions:
    method: str | None = _method(
        "How to choose the ranges. calib run's default, auto, measures their effect on the outputs. "
        "The plain rules are entropy (TensorRT's), minmax, percentile, mse and minkowski."
    )
    percentile: float | None = _method("The percentile for --method percentile. Default: 99.99.")
    p: float | None = _method("The power of the error for --method minkowski. Default: 3.")
    exclude: list[str] | None = _method(_EXCLUDE_HELP)
    quantize_head: bool = _method("Also quantize a detector's box decoding, which is left in float.", False)
    algorithm: str = _method("The calibrator to name in the table's header.", ENTROPY2)
    trt_version: str = _method("The TensorRT version to name in the table's header.", DEFAULT_VERSION)

    def arguments(self) -> dict[str, Any]:
        return vars(self) | {"exclude": self.exclude or ()}


@dataclass(frozen=True)
class ScoringOptions:
    labels: Path | None = _scoring(
        "The ground truth: a file of classes, a folder of YOLO labels or masks, or COCO JSON."
    )
    task: str = _scoring("How to read the outputs: auto, classify, detect, ssd, yolo, embed or none.", "auto")
    confidence: float = _scoring("The lowest score at which a detection counts.", 0.25)
    metric: str | None = _scoring("A file.py:function to run, which scores each sample.")
    decode: str | None = _scoring("A file.py:function to run, which turns the outputs into boxes and scores.")
    max_drop: float | None = _scoring("The largest loss of accuracy to accept. 0.01 is one percentage point.")

    @property
    def files(self) -> list[str]:
        return files_behind(self.labels, self.metric, self.decode)

    def arguments(self) -> dict[str, Any]:
        Gates(max_drop=self.max_drop).check_limits(has_metric=bool(self.metric))
        metric = load_function(self.metric) if self.metric else None
        return {
            "labels": self.labels,
            "task": self.task.lower(),
            "confidence": self.confidence,
            "metric": metric,
            "decode": load_function(self.decode) if self.decode else None,
        }


@dataclass(frozen=True)
class GateOptions:
    min_agreement: float | None = _scoring(
        "The lowest share of the float model's answers to keep, such as 0.98."
    )
    min_cosine: float | None = _scoring("The lowest cosine similarity with the float outputs, such as 0.99.")
    min_sqnr: float | None = _scoring("The lowest signal-to-quantization-noise ratio of the outputs, in dB.")

    def gates(self, max_drop: float | None = None) -> Gates:
        return Gates(max_drop=max_drop, **vars(self))


@dataclass(frozen=True)
class DeviceOptions:
    device: str = _execution("Where to run the model: auto, cpu or cuda.", "auto")
    threads: int | None = _execution("The number of CPU threads. Default: one for each core.", min=1)
    plugin: list[Path] | None = _execution(
        "Run this Python file, which implements plugin nodes. Can be repeated."
    )
    memory: str | None = _execution("The memory that samples and activations may use, such as 4G.")

    def arguments(self) -> dict[str, Any]:
        """The keywords that `collect`, `evaluate`, `sensitivity` and `tune` share."""
        return {"device": self.device, "threads": self.threads, "memory": self._bytes()}

    def _bytes(self) -> int | None:
        if self.memory is None:
            return None
        if not (found := re.fullmatch(r"(\d+\.?\d*) ?([kmgt])i?b?", self.memory.lower())):
            raise CalibError(f"--memory is '{self.memory}'. Give a number and a unit, such as 512M or 4G.")
        return max(1, int(float(found[1]) * 1024 ** ("kmgt".index(found[2]) + 1)))


@dataclass(frozen=True)
class ScaleOptions:
    shard: str = _execution("Process only part I of N of the samples, counting from 0.", "0/1", metavar="I/N")
    scheduler: str | None = _execution("Distribute the work with Dask: a scheduler's address, or local.")
    resume: bool = _execution("Resume an interrupted run from its checkpoint.", False)
    checkpoint_seconds: float = _execution("The number of seconds between checkpoints.", 60, min=0)

    def share(self) -> tuple[int, int]:
        if not (found := re.fullmatch(r"(\d+)/(\d+)", self.shard)):
            raise CalibError(f"--shard is '{self.shard}'. Write it as I/N, such as 0/8 for the first of 8.")
        return int(found[1]), int(found[2])


def _numbers(flag: str, text: str) -> list[float]:
    try:
        return [float(each) for each in re.split(r"\s*[,;]\s*|\s+", text.strip("[]() "))]
    except ValueError:
        raise CalibError(f"--{flag} is '{text}'. Give one number, or three separated by commas.") from None


def _size(text: str) -> tuple[int, int]:
    if not (found := re.fullmatch(r"(\d+)(?:[xX×,](\d+))?", text)):
        raise CalibError(f"--size is '{text}'. Give the height and then the width, as in 480x640.")
    return int(found[1]), int(found[2] or found[1])
