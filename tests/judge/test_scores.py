from calib.judge.scores import figure_table, notebook_summary

FIGURES = {
    "name": "<i>m",
    "as": "qdq",
    "task": "none",
    "samples": 100,
    "sqnr_db": 35.0,
    "agreement": None,
    **{f"layers_{name}": 0 for name in ("fp8", "fp16", "fp32", "float")},
    "layers_int8": 3,
}


def test_the_float_model_has_a_column_only_if_it_has_figures():
    assert figure_table([FIGURES])[::3] == [["", "<i>m"], ["SQNR", "35.0 dB"]]
    table = figure_table([FIGURES | {"metric_fp32": 2, "metric_int8": 1}])
    assert (table[0], table[-1]) == (["", "FP32", "<i>m"], ["Metric", "2", "1"])


def test_a_notebook_shows_each_verdict_and_keeps_names_as_text():
    html = notebook_summary([FIGURES, FIGURES | {"name": "other", "sqnr_db": 3.0}])
    assert "&lt;i&gt;m is close to the float model. other loses too much to ship." in html
    assert "<td>3.0 dB</td>" in html
    assert "<i>" not in html
