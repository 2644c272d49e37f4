"""The end of the demo, which shows how much the choice of method matters."""

from pathlib import Path
from typing import Any

from calib.audit.commands import command
from calib.bundled import demo
from calib.cli.output import columns, say
from calib.data.batch_stream import BatchStream
from calib.quantize.evaluate import evaluate
from calib.stats.statistics import Statistics
from calib.table.table import Table


def show_what_entropy_loses(
    statistics: Statistics, table: Table, stats_file: Path, where: dict[str, Any]
) -> None:
    heldout = BatchStream(demo().heldout, preprocess=demo().preprocess, labels=demo().heldout_labels)
    tables = {"entropy (TensorRT's method)": table, "mse": statistics.table("mse")}
    results = evaluate(demo().model, tables, heldout, **where).to_dict()["results"]
    rows = [(f"{results[0]['top1_fp32']:.1%}", "float")]
    rows += [(f"{each['top1_int8']:.1%}", f"INT8 with {each['name']}") for each in results]
    words = "table", stats_file, "--method", "mse", "-o", stats_file.with_suffix(".mse.cache")
    say(
        "",
        f"Top-1 accuracy on {results[0]['samples']:,} other images, in simulation:",
        *(f"  {line}" for line in columns(rows)),
        "For your own model, --method auto makes this choice. To make the mse table from the saved statistics:",
        f"  {command(*map(str, words))}",
    )
