"""The manual's commands run, and its links lead somewhere."""

import re
import shlex
from pathlib import Path

import pytest

from calib.cli.app import COMMANDS
from tests.support import require

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]


def blocks(page, language):
    """`page` is a path, or for the README a path and the start of a section's title."""
    path, _, section = page.partition("#")
    text = (ROOT / path).read_text("utf-8")
    if path == "README.md":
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


@pytest.mark.parametrize("page", ["README.md", "docs/guides/getting-started.md"])
def test_the_commands_run(page, cli, checkout):
    run_commands(page, cli)


def test_the_detector_guide_runs(cli, checkout, data):
    Path("yolo.onnx").symlink_to(data / "models/yolov5n_320.onnx")
    for number, image in enumerate(sorted((data / "coco128/images").glob("*.jpg"))[:16]):
        for kind, file in (("images", image), ("labels", data / f"coco128/labels/{image.stem}.txt")):
            (folder := Path(kind, "train" if number % 2 else "val")).mkdir(parents=True, exist_ok=True)
            (folder / file.name).symlink_to(file)
    Path("data.yaml").write_text("train: images/train\nval: images/val\nnc: 80\n")
    run_commands("README.md#A YOLO", cli)
    assert "mAP" in Path("yolo.html").read_text("utf-8")
    run_commands("docs/guides/detectors.md", cli)
    assert "network-mode=1" in Path("nvinfer.txt").read_text()


def test_the_transformer_guide_runs(cli, checkout, data, minilm):
    require("tokenizers")
    Path("encoder.onnx").symlink_to(minilm)
    Path("tokenizer.json").symlink_to(minilm.with_suffix(".tokenizer.json"))
    sentences = [
        line.split("\t")[1] for line in (data / "sst2/dev.tsv").read_text("utf-8").splitlines()[1:61]
    ]
    Path("sentences.txt").write_text("\n".join(sentences[:40]), "utf-8")
    Path("other-sentences.txt").write_text("\n".join(sentences[40:]), "utf-8")
    run_commands("README.md#A Hugging Face", cli)
    run_commands("docs/guides/transformers.md", cli)


@pytest.mark.parametrize("page", ["README.md", "docs/api.md"])
def test_the_python_runs(page, checkout, tmp_path):
    (source,) = blocks(page, "python")
    exec(source, {})
    assert (tmp_path / "fashion.cache").read_text().startswith("TRT-")


def test_the_pytorch_example_runs(checkout, capsys):
    require("onnxscript"), require("IPython")
    torch = require("torch")
    torch.manual_seed(0)
    nn, data = torch.nn, torch.utils.data
    module = nn.Sequential(nn.Conv2d(3, 8, 3), nn.ReLU(), nn.Flatten(), nn.Linear(288, 10))
    images = torch.randn(48, 3, 8, 8)
    loader = data.DataLoader(data.TensorDataset(images, module(images).argmax(1)), 16)
    (source,) = blocks("README.md#A PyTorch", "python")
    exec(source, {"module": module, "loader": loader, "val_loader": loader})
    assert "Evaluation on 48 samples" in capsys.readouterr().out
    assert Path("model.cache").read_text().startswith("TRT-")


def test_the_guides_diff_is_what_calib_prints(cli, checkout):
    run_commands("README.md", cli)
    (session,) = blocks("docs/guides/getting-started.md", "console")
    printed = ""
    for command in re.findall(r"^\$ calib (.*)", session, re.MULTILINE):
        printed = cli(*shlex.split(command.removesuffix("> /dev/null"))).out
    verdict = next(line for line in session.splitlines() if not line.startswith("$"))
    assert printed.startswith(verdict)


@pytest.mark.parametrize("name", [name for names in COMMANDS.values() for name in names])
def test_every_help_has_an_example(name, cli):
    assert f"Example: calib {name}" in " ".join(re.sub(r"\x1b\[[\d;]*m", "", cli(name, "--help").out).split())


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
