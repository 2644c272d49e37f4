"""The manual's examples run and print what it shows, and its links lead somewhere."""

import re
import shlex
from pathlib import Path

import onnx
import pytest

import calib
from calib.cli.app import COMMANDS
from tests.support import require

ROOT = Path(__file__).parent.parent
PAGES = [*sorted(ROOT.glob("*.md")), *sorted(ROOT.glob("docs/**/*.md"))]
NUMBER = r"\d+\.\d+"


def blocks(page, language):
    """`page` is a path, which may end in `#` and the start of a section's title."""
    path, has_section, section = page.partition("#")
    text = (ROOT / path).read_text("utf-8")
    if has_section:
        text = next(part for part in text.split("\n## ") if part.startswith(section))
    return re.findall(rf"^```{language}\n(.*?)^```", text, re.DOTALL | re.MULTILINE)


@pytest.fixture
def checkout(tmp_path, monkeypatch):
    (tmp_path / "datasets").symlink_to(ROOT / "datasets")
    monkeypatch.chdir(tmp_path)


def run_commands(page, cli):
    lines = "".join(blocks(page, "sh")).replace("\\\n", "").splitlines()
    commands = [line for line in lines if line.startswith("calib ")]
    assert commands
    for line in commands:
        result = cli(*shlex.split(line, comments=True)[1:])
        assert result.code == int("exits with 1" in line), f"{line}\n{result.err}"


def run_session(page, cli):
    """`...` stands for any lines, and a figure may differ by what another processor's rounding explains."""
    (session,) = blocks(page, "console")
    session = session.replace("\\\n", "")
    for command, shown in re.findall(r"^\$ calib (.*)\n((?:(?!\$).*\n)*)", session, re.MULTILINE):
        printed = cli(*shlex.split(command)).out
        pattern = "".join(
            r"(?:.*\n)*?" if line == "...\n" else f"({NUMBER})".join(map(re.escape, re.split(NUMBER, line)))
            for line in shown.splitlines(keepends=True)
        )
        assert (found := re.fullmatch(pattern, printed)), printed
        figures = [float(each) for each in re.findall(NUMBER, shown)]
        assert [float(each) for each in found.groups()] == pytest.approx(figures, abs=0.3)


@pytest.mark.slow
def test_the_readme_goes_from_the_demo_to_a_plot(cli, checkout):
    run_session("README.md", cli)
    exec(*blocks("README.md", "python"), {})
    run_commands("README.md#From images", cli)
    measured, plain = (calib.Table.read(name)["stem/relu"] for name in ("fashion.cache", "entropy.cache"))
    assert measured > 2 * plain
    assert Path("histogram.png").exists()


@pytest.mark.slow
def test_the_readme_takes_a_model_of_ones_own(cli, checkout, data, resnet18):
    Path("model.onnx").symlink_to(resnet18)
    for folder, source in (("images", "imagenet_calib"), ("val", "imagenet_val")):
        Path(folder).mkdir()
        for image in sorted((data / source).rglob("*.[jJ][pP]*"))[::12][:40]:
            Path(folder, image.name).symlink_to(image)
    run_commands("README.md#Your own", cli)


@pytest.mark.slow
def test_getting_started_runs(cli, checkout):
    run_commands("docs/guides/getting-started.md", cli)
    run_session("docs/guides/getting-started.md", cli)


@pytest.mark.slow
def test_eval_prints_what_its_page_shows(cli, checkout):
    run_session("docs/evaluate.md", cli)


@pytest.mark.slow
def test_the_detector_guide_runs(cli, checkout, data):
    model = onnx.load(data / "models/yolov8n_320.onnx")
    stated = {"author": "Ultralytics", "task": "detect", "stride": "32", "imgsz": "[320, 320]"}
    onnx.helper.set_model_props(model, stated | {"names": str({n: f"class {n}" for n in range(80)})})
    onnx.save(model, "yolo.onnx")
    for number, image in enumerate(sorted((data / "coco128/images").glob("*.jpg"))[:32]):
        for kind, file in (("images", image), ("labels", data / f"coco128/labels/{image.stem}.txt")):
            (folder := Path(kind, "train" if number % 4 else "val")).mkdir(parents=True, exist_ok=True)
            (folder / file.name).symlink_to(file)
    Path("data.yaml").write_text("train: images/train\nval: images/val\nnc: 80\n")
    run_commands("docs/guides/detectors.md", cli)
    assert re.search(r"^network-mode=[13]$", Path("nvinfer.txt").read_text(), re.MULTILINE)


@pytest.mark.slow
def test_the_transformer_guide_runs(cli, checkout, data, minilm):
    require("tokenizers")
    Path("encoder.onnx").symlink_to(minilm)
    Path("tokenizer.json").symlink_to(minilm.with_suffix(".tokenizer.json"))
    sentences = [
        line.split("\t")[1] for line in (data / "sst2/dev.tsv").read_text("utf-8").splitlines()[1:61]
    ]
    Path("sentences.txt").write_text("\n".join(sentences[:40]), "utf-8")
    Path("other-sentences.txt").write_text("\n".join(sentences[40:]), "utf-8")
    run_commands("docs/guides/transformers.md", cli)


@pytest.mark.slow
def test_the_api_example_runs(checkout):
    exec(*blocks("docs/api.md## Python API", "python"), {})
    assert Path("fashion.cache").read_text().startswith("TRT-")


def test_the_api_page_names_everything_public():
    page = (ROOT / "docs/api.md").read_text("utf-8")
    rows = "".join(re.findall(r"^\|(.*?)\|", page, re.MULTILINE))
    assert set(re.findall(r"`(\w+)`", rows)) == set(calib.__all__)


@pytest.mark.slow
def test_the_pytorch_example_runs(checkout, capsys):
    require("onnxscript")
    torch = require("torch")
    torch.manual_seed(0)
    nn, data = torch.nn, torch.utils.data
    module = nn.Sequential(nn.Conv2d(3, 8, 3), nn.ReLU(), nn.Flatten(), nn.Linear(288, 10))
    images = torch.randn(48, 3, 8, 8)
    loader = data.DataLoader(data.TensorDataset(images, module(images).argmax(1)), 16)
    (source,) = blocks("docs/api.md#PyTorch", "python")
    exec(source, {"module": module, "loader": loader, "val_loader": loader})
    assert "float model" in capsys.readouterr().out
    assert calib.Table.read("model.int8.onnx")
    assert Path("model.cache").read_text().startswith("TRT-")


@pytest.mark.parametrize("name", [name for names in COMMANDS.values() for name in names])
def test_every_help_has_an_example(name, cli):
    assert f"Example: calib {name}" in " ".join(re.sub(r"\x1b\[[\d;]*m", "", cli(name, "--help").out).split())


def test_the_architecture_names_files_that_exist():
    paths = re.findall(r"`([\w/]+(?:/|\.py))`", (ROOT / "docs/architecture.md").read_text("utf-8"))
    assert paths
    assert [
        each for each in paths if not (ROOT / "calib" / each).exists() and not (ROOT / each).exists()
    ] == []


def test_the_readme_leads_to_every_page():
    readme = (ROOT / "README.md").read_text("utf-8")
    assert {ROOT / path for path in re.findall(r"\((docs/[^)#]*\.md)", readme)} == set(
        ROOT.glob("docs/**/*.md")
    )


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            titles = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles], (
                path
            )
