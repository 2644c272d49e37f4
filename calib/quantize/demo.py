"""What the demo adds to a calibration: its table beside entropy's, on labelled images."""

from collections.abc import Iterator
from typing import Any

from calib.bundled import demo
from calib.data.batch_stream import BatchStream
from calib.quantize.evaluate import evaluate
from calib.quantize.result import Result


def beside_entropy(result: Result, **where: Any) -> Iterator[tuple[str, str]]:
    assert result.statistics and result.table  # noqa: PT018
    images = BatchStream(demo().heldout, preprocess=demo().preprocess, labels=demo().heldout_labels)
    tables = [result.table, result.statistics.table("entropy")]
    ours, entropy = evaluate(demo().model, tables, images, **where).to_dict()["results"]
    yield (
        f"Top-1 on {ours['samples']:,} other images",
        f"{ours['top1_fp32']:.1%} in float, {ours['top1_int8']:.1%} with this table, "
        f"{entropy['top1_int8']:.1%} with plain entropy",
    )
