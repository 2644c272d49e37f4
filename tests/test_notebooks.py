import os
import re
import sys
from pathlib import Path

import pytest

import calib
from tests.support import require

nbclient, nbformat, jupyter_client = map(require, ("nbclient", "nbformat", "jupyter_client"))

ROOT = Path(__file__).resolve().parent.parent
NOTEBOOKS = sorted((ROOT / "notebooks").glob("*.ipynb"))
# What a notebook's prose promises, by its number.
PROMISES = {
    "1": [
        "TRT-100300-EntropyCalibration2",
        "fashion.cache is close to the float model.",
        "plain entropy loses too much",
        "header-version",
        "No findings.",
    ],
    "2": ["The table is close to the float model.", "top1_int8"],
    "3": ["The input scale is off by 255", "Passed: False", "good is close", "suspect loses too much"],
    "4": ["Same scales: True", "old cache loses too much", "tuned.onnx is close", "Passed: True"],
    "5": ["The entropy table loses too much", "INT8 is close", "FP8 is close"],
    "6": [
        "Tables: Most scales changed",
        "Statistics: The data has not drifted",
        "darker",
        "Calibrated on both",
    ],
}


@pytest.mark.slow
@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)
def test_a_notebook_runs_and_shows_what_it_promises(path, tmp_path, request):
    models = (
        {"CALIB_MODELS": str(request.getfixturevalue("minilm").parent)} if "transformer" in path.name else {}
    )
    notebook = nbformat.read(path, as_version=4)
    kernel = jupyter_client.AsyncKernelManager(kernel_name="python3")
    # A user's own "python3" kernel may belong to another environment.
    kernel.kernel_spec.argv[0] = sys.executable
    environment = (
        os.environ
        | models
        | {
            "PYTHONPATH": str(ROOT),
            "MPLBACKEND": "module://matplotlib_inline.backend_inline",
        }
    )
    nbclient.NotebookClient(notebook, km=kernel, timeout=600).execute(
        cwd=str(tmp_path), env=environment, cleanup_kc=True
    )
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]
    assert any("image/png" in output.get("data", {}) for output in outputs)
    shown = "".join(output.get("text") or output.data.get("text/html", "") for output in outputs)
    for promise in PROMISES[path.name[0]]:
        assert promise in shown


@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)
def test_a_notebook_uses_only_the_public_api(path):
    cells = nbformat.read(path, as_version=4).cells
    code = "\n".join(cell.source for cell in cells if cell.cell_type == "code")
    assert set(re.findall(r"\bcalib\.(\w+)", code)) <= set(calib.__all__)
