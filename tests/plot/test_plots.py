import json
import math

import matplotlib
import numpy as np
import pytest
from matplotlib import pyplot
from matplotlib.text import Text
from PIL import Image

import calib
from calib import CalibError, Table, plot
from tests.audit.made_statistics import statistics_of
from tests.support import gaussian

pytestmark = pytest.mark.filterwarnings("error:Glyph", "error:constrained_layout", "error::RuntimeWarning")

LONG = "$\\nope$" + "/very/long" * 20
ODD = Table({LONG: 0, "_<script>名": math.inf, "[red]": 0.1, "n": math.nan, "d": 1e-45})


@pytest.fixture(autouse=True)
def no_display():
    matplotlib.use("agg")
    yield
    pyplot.close("all")


def drawn(ax):
    """Every piece of text, once the figure is seen to render with all of it on the page."""
    figure = ax.figure
    figure.canvas.draw()
    page, ink = figure.bbox_inches.padded(0.05), figure.get_tightbbox()
    assert page.contains(*ink.min)
    assert page.contains(*ink.max)
    assert ax.get_position().width > 0.45
    return [text.get_text() for text in figure.findobj(Text)]


def test_the_distribution_counts_every_sound_scale(data):
    ax = plot.scales(data / "tables/CalibrationTableSSD")
    tallest = max(ax.patches, key=lambda bar: bar.get_height())
    assert sum(bar.get_height() for bar in ax.patches) == 291
    assert tallest.get_x() < 6 < tallest.get_x() + tallest.get_width()
    assert "292 tensors in CalibrationTableSSD. Left out: 1 denormal." in drawn(ax)


@pytest.mark.slow
@pytest.mark.parametrize(
    "table",
    [ODD, Table({}), Table({f"{LONG}{i}": 1.01**i / 1e3 for i in range(900)})],
    ids=["odd", "empty", "900"],
)
def test_table_plots_survive_odd_scales_and_long_names(table):
    other = Table(dict.fromkeys(table, 0.05))
    assert drawn(plot.scales(table, other, labels=[LONG, "_b"])).count("_b") == 1
    assert "Range per tensor" in drawn(plot.ranges(table))
    assert "B against A" in drawn(plot.compare(table, other))


def test_ranges_follow_the_graph_and_keep_names_as_text():
    stats = statistics_of({"b$x$": gaussian(100), "a": 2 * gaussian(100)})
    ax = plot.ranges(Table({"stray": 3, "a": 2, "b$x$": 1}), stats=stats)
    assert [tick.get_text() for tick in ax.get_xticklabels()] == [r"b\$x\$", "a", "stray"]
    assert sorted(ax.collections[1].get_offsets().tolist()) == [[1, 127], [2, 254], [3, 381]]


def test_compare_names_the_largest_change(data):
    _, ax = pyplot.subplots(figsize=(9, 5), layout="constrained")
    assert plot.compare(data / "tables/v1_yolov3_a.table", data / "tables/v1_yolov3_b.table", ax=ax) is ax
    assert "×255  data" in drawn(ax)


def test_a_histogram_marks_the_range_of_every_method():
    stats = statistics_of({"x": gaussian(20_000)})
    ax = plot.histogram(stats, "x", table=Table({"x": 2 / 127}))
    methods = ("entropy", "minmax", "percentile", "mse", "minkowski")
    expected = [127 * stats.table(method)["x"] for method in methods]
    assert [line.get_xdata()[0] for line in ax.lines] == pytest.approx([*expected, 2])
    thresholds, divergences = ax.figure.axes[1].lines[0].get_data()
    assert thresholds[np.argmin(divergences)] == pytest.approx(expected[0], rel=2e-3)
    assert "KL divergence" in drawn(ax)
    with pytest.raises(CalibError, match="no tensor 'xx'"):
        plot.histogram(stats, "xx")


@pytest.mark.slow
def test_statistics_plots_survive_masks_zeros_and_empty_tensors():
    values = {LONG: [0, -3.4e38, 1, -math.inf] * 9, "zero": [0] * 9, "empty": [], "tiny": [1e-44] * 2}
    stats = statistics_of(values)
    for name in values:
        assert "values" in drawn(plot.histogram(stats, name))
    assert "|x|" in drawn(plot.heatmap(stats, table=Table({**stats.table(), "zero": 0})))


def test_the_heat_map_puts_each_tensor_at_its_magnitude():
    stats = statistics_of({f"t{i}": np.full(4, 1.01**i) for i in range(900)})
    ax = plot.heatmap(stats)
    (mesh,) = ax.collections
    lower_edges = mesh.get_coordinates()[:, 0, 1][mesh.get_array().argmax(axis=0)]
    assert np.allclose(lower_edges, 1.01 ** np.arange(900), rtol=0.2)
    assert "900 tensors over 200 samples, zeros left out." in drawn(ax)


@pytest.mark.slow
def test_sensitivity_is_drawn_worst_first():
    demo = calib.demo()
    stream = calib.BatchStream(demo.images, preprocess=demo.preprocess, samples=8)
    layers = calib.sensitivity(demo.model, calib.collect(demo.model, stream, device="cpu").table(), stream)
    ax, frame = plot.sensitivity(layers), layers.to_frame()
    assert [tick.get_text() for tick in ax.get_yticklabels()] == frame["layer"].tolist()
    assert ax.collections[1].get_offsets()[0].tolist() == [frame["activations_sqnr_db"].iloc[0], 0]
    assert "weights" in drawn(ax)


@pytest.fixture
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    stats = statistics_of({"x": gaussian(500), "y": 3 * gaussian(500)})
    stats.write("s")
    stats.table("minmax").write("t")
    return tmp_path


@pytest.mark.parametrize(
    ("arguments", "kind", "title"),
    [
        ("s", "scales", "s (entropy)"),
        ("t s --kind ranges", "ranges", "largest |x| seen"),
        ("t s --kind compare", "compare", "B against A"),
        ("s t --kind heatmap", "heatmap", "orange mark"),
        ("t s --tensor y", "histogram", "the table"),
    ],
)
def test_the_command_draws_each_kind(cli, files, arguments, kind, title):
    assert json.loads(cli("plot", *arguments.split(), "-o", "p.svg", "--format", "json").out)["kind"] == kind
    assert title in (files / "p.svg").read_text(encoding="utf-8")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("t --tensor x -o p.png", "--stats"),
        ("t --kind compare -o p.png", "two tables"),
        ("t -o p.doc", ".png"),
        ("t -o t", "input"),
        pytest.param(f"{'t' * 300} -o p.png", "cannot be read", id="unreachable"),
    ],
)
def test_the_command_refuses_what_it_cannot_draw(cli, files, arguments, message):
    outcome = cli("plot", *arguments.split())
    assert outcome.code == 2
    assert message in outcome.err
    assert sorted(path.name for path in files.iterdir()) == ["s", "t"]


@pytest.mark.parametrize("suffix", ["png", "jpg", "tif", "svg"])
def test_a_plot_replaces_a_plot_but_no_other_image(cli, tmp_path, suffix):
    Table({"x": 1}).write(tmp_path / "t")
    assert [cli("plot", tmp_path / "t", "-o", tmp_path / f"p.{suffix}").code for _ in range(2)] == [0, 0]
    Image.new("RGB", (8, 8)).save(sample := tmp_path / "sample.png")
    assert cli("plot", tmp_path / "t", "-o", sample).code == 2
