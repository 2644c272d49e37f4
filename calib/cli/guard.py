"""Keeps an output from replacing what a command reads."""

from pathlib import Path

from calib._util.files import check_writable


def check_output(output: Path | None, *inputs: Path | None, model: Path | None = None) -> None:
    """Also protects the external weights of `model`, and of a Q/DQ model that is given as a table."""
    paths = [path for path in (*inputs, model) if path]
    check_writable(output, inputs=paths)
    models = [path for path in paths if (path is model or path.suffix.lower() == ".onnx") and path.is_file()]
    if models and output and output.is_file():
        from calib.model.onnx_file import read_onnx

        check_writable(output, inputs=[file for path in models for file in read_onnx(path)[2]])
