"""The statistics file: an `.npz` that NumPy alone can open. docs/formats.md describes it."""

import json
import math
import types
import zipfile
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import asdict, is_dataclass
from functools import cache
from typing import Any, NamedTuple, get_args, get_origin, get_type_hints

import numpy as np
from numpy.typing import NDArray

from calib import limits
from calib.errors import CalibError, option
from calib.files import PathLike, reading
from calib.graph.outline import Tensor
from calib.npz import numpy_errors, open_npz, read_member
from calib.outputs import STATISTICS, replacing
from calib.stats.histogram import KEYS, LAST_MAGNITUDE, NEGATIVE, Histogram, keys_of
from calib.stats.methods.entropy import BINS, Replay
from calib.stats.records import Provenance
from calib.stats.summaries import CHANNELS, KEPT, LEVELS, TONES, Summaries

FORMAT = "calib-statistics"
VERSION = 2

Halves = tuple[Mapping[str, Histogram], Mapping[str, Histogram]]


class Contents(NamedTuple):
    tensors: tuple[Tensor, ...]
    halves: Halves
    provenance: Provenance
    replays: Mapping[str, Replay]
    summaries: Summaries | None


def write_statistics(path: PathLike, contents: Contents) -> None:
    tensors, halves, provenance, replays, summaries = contents
    histograms = [half[tensor.name] for tensor in tensors for half in halves]
    about = {
        "format": FORMAT,
        "version": VERSION,
        "tensors": [asdict(tensor) for tensor in tensors],
        "provenance": asdict(provenance),
        "summarised": summaries and summaries.tensors,
        "kept_samples": len(summaries.positions) if summaries else 0,
    }
    arrays: dict[str, NDArray[Any]] = {
        "about": np.frombuffer(json.dumps(about).encode(), np.uint8),
        "bins": np.array([each.keys.size for each in histograms], np.int64).reshape(-1, 2),
        "extremes": np.array([each.scalars()[:2] for each in histograms], np.float32).reshape(-1, 2, 2),
        "non_finite": np.array([each.scalars()[2:] for each in histograms], np.int64).reshape(-1, 2, 3),
    }
    if replays:
        arrays["replay_spans"] = np.array([replays[tensor.name].span for tensor in tensors])
        arrays["replay_counts"] = np.array([replays[tensor.name].counts for tensor in tensors])
    if summaries:
        arrays |= {key: array for key, array in vars(summaries).items() if key != "tensors"}
    # Not np.savez_compressed: its level of compression takes many times as long, for a little less size.
    with (
        replacing(path, STATISTICS) as file,
        zipfile.ZipFile(file, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive,
    ):
        for key, array in arrays.items():
            with archive.open(f"{key}.npy", "w", force_zip64=True) as member:
                np.lib.format.write_array(member, array, allow_pickle=False)
        size = int(arrays["bins"].sum())
        _write_joined(archive, "keys", (each.keys for each in histograms), size, np.dtype(np.int32))
        _write_joined(archive, "counts", (each.counts for each in histograms), size, np.dtype(np.int64))


def _write_joined(
    archive: zipfile.ZipFile, key: str, parts: Iterable[NDArray[Any]], size: int, dtype: np.dtype[Any]
) -> None:
    """As one array, which is never whole in memory: a checkpoint must not raise a run's peak."""
    header = {"descr": dtype.str, "fortran_order": False, "shape": (size,)}
    with archive.open(f"{key}.npy", "w", force_zip64=True) as member:
        np.lib.format.write_array_header_1_0(member, header)
        for part in parts:
            member.write(part.astype(dtype, casting="safe", copy=False).tobytes())


def read_statistics(path: PathLike) -> Contents:
    with reading(path) as file, numpy_errors(path):
        archive = open_npz(file, path) if file.peek(2).startswith(b"PK") else None
        about = _about(archive, path) if archive and "about.npy" in archive.namelist() else {}
        if archive is None or about.get("format") != FORMAT:
            raise CalibError(
                f"{path} is not a statistics file. Calibrate with {option('stats')} to make one."
            )
        if about["version"] not in (1, VERSION):
            raise CalibError(
                f"{path} has format version {about['version']}, from a newer calib. Upgrade calib."
            )

        def array(key: str, dtype: type, *shape: int) -> NDArray[Any]:
            found = read_member(archive, key, path, math.prod(shape) * np.dtype(dtype).itemsize)
            _demand(found.shape == shape, f"'{key}' has the wrong shape")
            return found.astype(dtype, casting="safe", copy=False)

        tensors = _typed(tuple[Tensor, ...], about["tensors"])
        provenance = _typed(Provenance, about["provenance"])
        names, size = _checked_names(tensors), len(tensors)
        _demand(
            all(0 <= part.shard < part.shards and part.samples >= 0 for part in provenance.parts),
            "a shard's number or sample count is out of range",
        )

        bins = array("bins", np.int64, size, 2).ravel()
        _demand(bins.min() >= 0 and bins.max() <= KEYS, "a number of bins is out of range")
        keys = np.split(array("keys", np.int32, int(bins.sum())), np.cumsum(bins)[:-1])
        counts = np.split(array("counts", np.int64, int(bins.sum())), np.cumsum(bins)[:-1])
        _demand(all(each.min(initial=1) > 0 for each in counts), "a count is out of range")
        extremes = array("extremes", np.float32, size, 2, 2).reshape(-1, 2).tolist()
        non_finite = array("non_finite", np.int64, size, 2, 3).reshape(-1, 3).tolist()
        histograms = [
            _checked(Histogram(own_keys, own_counts, *ends, *others))
            for own_keys, own_counts, ends, others in zip(keys, counts, extremes, non_finite, strict=True)
        ]
        replays = {}
        if provenance.replay_batch_size:
            spans, linear = (
                array("replay_spans", np.float64, size),
                array("replay_counts", np.int64, size, BINS),
            )
            _demand(
                np.isfinite(spans).all() and spans.min() >= 0 and linear.min() >= 0,
                "a replay is out of range",
            )
            replays = dict(zip(names, map(Replay, spans.tolist(), linear), strict=True))
        summaries = None if about.get("summarised") is None else _read_summaries(about, tensors, array)
    first, second = (dict(zip(names, histograms[half::2], strict=True)) for half in (0, 1))
    return Contents(tensors, (first, second), provenance, replays, summaries)


def _read_summaries(about: Any, tensors: Sequence[Tensor], array: Callable[..., NDArray[Any]]) -> Summaries:
    names, rows = _typed(tuple[str, ...], about["summarised"]), _typed(int, about["kept_samples"])
    _demand(0 < rows <= KEPT, "its number of kept samples is out of range")
    known = set(names)
    _demand(all(tensor.inputs or tensor.name in known for tensor in tensors), "a tensor lacks its summary")
    summaries = Summaries(
        names,
        array("reach", np.float32, len(names), 2),
        array("holders", np.int64, len(names), 2),
        array("positions", np.int64, rows),
        array("levels", np.float32, rows, len(names), len(LEVELS)),
        array("tones", np.float32, rows, CHANNELS, len(TONES)),
    )
    unsigned = summaries.reach, summaries.holders, summaries.positions, summaries.levels
    _demand(all((each >= 0).all() for each in unsigned), "a summary is out of range")
    return summaries


def _about(archive: zipfile.ZipFile, path: PathLike) -> Any:
    text = read_member(archive, "about", path, limits.TABLE_BYTES).tobytes()
    _demand(text.count(b"{") + text.count(b"[") <= 2 * limits.TABLE_TENSORS, "it has too many tensors")
    _demand(text.count(b",") <= 8 * limits.TABLE_TENSORS, "it has too many values")
    return json.loads(text)


def _demand(condition: object, fault: str) -> None:
    if not condition:
        raise ValueError(fault)


def _checked_names(tensors: Sequence[Tensor]) -> list[str]:
    seen: dict[str, None] = {}
    for tensor in tensors:
        sources = [*tensor.inputs, *filter(None, [tensor.scale_from])]
        _demand(
            tensor.name not in seen and all(name in seen for name in sources), "its tensors are out of order"
        )
        seen[tensor.name] = None
    return list(seen)


def _checked(histogram: Histogram) -> Histogram:
    keys, counts, ends = histogram.keys, histogram.counts, (histogram.minimum, histogram.maximum)
    _demand(min(histogram.scalars()[2:]) >= 0, "a count is negative")
    if not keys.size:
        _demand(ends == (math.inf, -math.inf), "an empty histogram has extremes")
        return histogram
    magnitudes = keys & (NEGATIVE - 1)
    _demand(keys[0] >= 0 and keys[-1] < KEYS and (keys[1:] > keys[:-1]).all(), "its keys are out of order")
    _demand(counts.sum(dtype=np.float64) < 2**62, "a count is out of range")
    _demand(all(map(math.isfinite, ends)) and ends[0] <= ends[1], "its extremes are out of order")
    _demand(magnitudes.max() == keys_of(histogram.peak) <= LAST_MAGNITUDE, "its bins contradict its extremes")
    return histogram


def _typed(kind: Any, value: Any) -> Any:
    """`value`, from JSON, as the annotation `kind` describes it."""
    origin, arguments = get_origin(kind), get_args(kind)
    if origin is types.UnionType:
        return None if value is None else _typed(arguments[0], value)
    expected = dict if is_dataclass(kind) else {tuple: list, None: kind}.get(origin, origin)
    _demand(type(value) is expected, f"it has {type(value).__name__} where {expected.__name__} belongs")
    if origin is tuple:
        kinds = arguments[:1] * len(value) if arguments[-1] is ... else arguments
        return tuple(_typed(*pair) for pair in zip(kinds, value, strict=True))
    if origin is dict:
        return {key: _typed(arguments[1], item) for key, item in value.items()}
    if is_dataclass(kind) and isinstance(kind, type):
        # A field that an older version lacks takes its default.
        return kind(
            **{name: _typed(hint, value[name]) for name, hint in _hints(kind).items() if name in value}
        )
    return value


_hints = cache(get_type_hints)
