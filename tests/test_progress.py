import sys

import pytest

from calib.errors import warn
from calib.progress import begin_stage, progress_bar, staged_progress


@pytest.fixture(autouse=True)
def every_job_is_long(monkeypatch):
    monkeypatch.setattr("calib.progress._QUIET_SECONDS", 0)
    monkeypatch.delitem(sys.modules, "ipykernel", raising=False)


def search():
    with staged_progress("Tuning", ["ranges", "weights"]):
        begin_stage("ranges")
        with progress_bar("Probing", 4, unit="probes") as advance, progress_bar("Evaluating", 99) as inner:
            inner(1)
            advance(3)
            warn("Look here.")
        begin_stage("weights")
        with progress_bar("Fitting", None, unit="layers") as advance:
            advance(1)


def test_a_terminal_gets_one_line_of_real_counts(capsys, monkeypatch):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    with pytest.warns(match="Look here"):
        search()
    shown = capsys.readouterr().err
    assert "Tuning 1/2, ranges: probing" in shown
    assert "3/4 probes" in shown
    assert "Tuning 2/2, weights: fitting 0 layers" in shown
    assert "99" not in shown
    assert "\n" not in shown
    assert not shown.split("\r")[-2].strip()


def test_a_log_gets_nothing(capsys):
    with pytest.warns(match="Look here"):
        search()
    assert capsys.readouterr().err == ""


@pytest.mark.slow
def test_a_notebook_gets_the_bar():
    nbclient, nbformat = pytest.importorskip("nbclient"), pytest.importorskip("nbformat")
    code = """import calib.progress
calib.progress._QUIET_SECONDS = 0
with calib.progress.progress_bar("Calibrating", 7) as advance:
    advance(7)"""
    notebook = nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(code)])
    shown = str(nbclient.NotebookClient(notebook).execute().cells[0].outputs)
    assert "0/7 samples" in shown
    assert "Warning" not in shown
