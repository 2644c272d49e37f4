"""Renders a template into one HTML file that needs no network."""

import math
from pathlib import Path
from typing import Any

from calib.audit.formatting import decibels, decimal, percent
from calib.files import PathLike
from calib.outputs import REPORT, write_file
from calib.text import counted, printable
from calib.version import __version__


def write_page(path: PathLike, template: str, **values: Any) -> None:
    import jinja2

    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent / "templates"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        finalize=lambda value: printable(value) if type(value) is str else value,
    )
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":")}
    environment.filters.update(counted=counted, decibels=decibels, decimal=decimal, percent=percent)
    html = environment.get_template(template).render({"version": __version__, "data": {}} | values)
    write_file(path, html.encode(errors="backslashreplace"), REPORT)


def for_chart(value: float) -> float | str:
    """A number for a page's script, in few digits. JSON has no infinity, but Number("Infinity") does."""
    if math.isfinite(value):
        return float(f"{value:.6g}")
    return "NaN" if math.isnan(value) else "Infinity" if value > 0 else "-Infinity"
