"""Keeps an output from replacing what a command reads."""

from pathlib import Path

from calib.files import check_writable
from calib.table.table import is_onnx_file


def check_output(output: Path | None, *inputs: Path | None) -> None:
    """Also protects the external weights of each input that is a model, as a table may be."""
    paths = [path for path in inputs if path]
    check_writable(output, inputs=paths)
    if output and output.is_file() and (models := list(filter(is_onnx_file, paths))):
        from calib.graph.onnx_file import existing_weight_files

        check_writable(output, inputs=[file for path in models for file in existing_weight_files(path)])
