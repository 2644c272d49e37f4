"""Joining the statistics of shards, or of separate data sets."""

import math
import os
from collections.abc import Iterable
from dataclasses import replace

from calib.errors import CalibError, option, warn
from calib.files import PathLike
from calib.stats.records import Part, Provenance
from calib.stats.statistics import Statistics, as_statistics
from calib.stats.summaries import joined
from calib.usercode import are_alike


def merge(statistics: Iterable[Statistics | PathLike]) -> Statistics:
    """Add up statistics, or files of them, of one model under one preprocessing. Order does not matter.

    Args:
        statistics: `Statistics` objects, or the paths of their files. No two may share a sample.

    Returns:
        The `Statistics` of all their samples. For a run's shards, its tables are those of the whole run.

    Example:
        calib.merge(["shard0.npz", "shard1.npz"]).table("entropy").write("model.cache")
    """
    if isinstance(statistics, str | os.PathLike | Statistics):
        statistics = [statistics]
    total: Statistics | None = None
    origins: list[tuple[str, Part]] = []
    for number, source in enumerate(statistics):
        each = as_statistics(source)
        name = f"statistics {number}" if each is source else str(source)
        _check_mergeable(each, name, origins)
        if total is not None:
            _check_alike(each, name, total, origins[0][0])
        origins += ((name, part) for part in each.provenance.parts)
        total = each if total is None else added(total, each)
    if total is None:
        raise CalibError("There is nothing to merge. Name at least one statistics file.")
    if len(total.provenance.devices) > 1:
        warn(
            f"The statistics come from {' and '.join(total.provenance.devices)}. They merge, but the last "
            "bits of a scale may differ from a single run's."
        )
    warn_if_incomplete(total.provenance)
    return total


def added(one: Statistics, other: Statistics) -> Statistics:
    """The sum, unchecked."""
    a, b = one.provenance, other.provenance
    ranges = dict(a.input_ranges)
    for name, (low, high) in b.input_ranges.items():
        ranges[name] = min(low, ranges.get(name, (low,))[0]), max(high, ranges.get(name, (high,))[-1])
    provenance = replace(
        a,
        parts=tuple(sorted(a.parts + b.parts, key=lambda part: (part.run, part.shards, part.shard))),
        platforms=tuple(sorted({*a.platforms, *b.platforms})),
        input_ranges=ranges,
        skipped=tuple(sorted({*a.skipped, *b.skipped})),
    )
    first, second = (
        {name: histogram + theirs[name] for name, histogram in ours.items()}
        for ours, theirs in zip(one.halves, other.halves, strict=True)
    )
    summaries = None
    if one.summaries and other.summaries and one.summaries.tensors == other.summaries.tensors:
        summaries = joined([one.summaries, other.summaries])
    # Where only one comes from a version 1 file, the other knows more about the graph.
    tensors = one.tensors if one.fused else other.tensors
    return Statistics(tensors, (first, second), provenance, {}, summaries)


def warn_if_incomplete(provenance: Provenance) -> None:
    for run in dict.fromkeys(part.run for part in provenance.parts):
        parts = [part for part in provenance.parts if part.run == run]
        covered = math.fsum(1 / part.shards for part in parts)
        if covered < 1 - 1e-9:
            shards = parts[0].shards
            absent = (
                i for i in range(min(shards, 2**16)) if not any(_overlap(i, shards, part) for part in parts)
            )
            listed = ", ".join(f"{i}/{shards}" for i, _ in zip(absent, range(8), strict=False))
            warn(
                f"Shards of {parts[0].data} are missing ({listed or 'of another split'}): these statistics cover "
                f"{covered:.0%} of it. Join all of its shards with: calib merge"
            )
        if any(part.resume_at is not None for part in parts):
            warn(
                f"These statistics of {parts[0].data} are the checkpoint of an unfinished run. "
                f"Continue it with {option('resume')}."
            )


def _check_mergeable(each: Statistics, name: str, origins: list[tuple[str, Part]]) -> None:
    if each.replays:
        raise CalibError(
            f"{name} was made with {option('match_tensorrt')}, which depends on the order of batches and cannot be "
            "merged. Run without it."
        )
    for part in each.provenance.parts:
        for origin, known in origins:
            if _may_share_samples(part, known):
                raise CalibError(
                    f"{name} holds shard {part.shard}/{part.shards} of {part.data}, which shares samples "
                    f"with {origin}, so they would count twice. Give each shard once."
                )


def _check_alike(each: Statistics, name: str, total: Statistics, first: str) -> None:
    ours, theirs = each.provenance, total.provenance
    if ours.model_sha256 != theirs.model_sha256:
        raise CalibError(
            f"{name} comes from a different model ({ours.model}, SHA-256 {ours.model_sha256[:12]}) than {first} "
            f"({theirs.model}, {theirs.model_sha256[:12]}). Run every shard on the same file."
        )
    if not are_alike(ours.preprocessing, theirs.preprocessing):
        raise CalibError(
            f"{name} has different preprocessing ({ours.preprocessing}) than {first} ({theirs.preprocessing}). "
            "Run every shard with the same options."
        )
    mine, others = ("; ".join(side.references) or "none" for side in (ours, theirs))
    if not are_alike(mine, others):
        raise CalibError(
            f"{name} has different plugin references ({mine}) than {first} ({others}). "
            "Run every shard with the same plugin files."
        )
    if each.halves[0].keys() != total.halves[0].keys():
        raise CalibError(
            f"{name} holds different tensors than {first}. Run every shard with the same plugin files."
        )


def _may_share_samples(one: Part, other: Part) -> bool:
    if one.run == other.run:
        return _overlap(one.shard, one.shards, other)
    are_apart = any(a.stop is not None and a.stop <= b.start for a, b in ((one, other), (other, one)))
    return one.identity == other.identity and not (one.picked == other.picked and are_apart)


def _overlap(shard: int, shards: int, other: Part) -> bool:
    """Whether some sample lies in both shards, which need not be of the same split."""
    return (shard - other.shard) % math.gcd(shards, other.shards) == 0
