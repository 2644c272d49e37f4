import os
import signal
from dataclasses import dataclass
from pathlib import Path

import pytest
from hypothesis import settings

from calib.cli.app import invoke
from tests.graphs import minmax, residual_net
from tests.support import gaussian, missing

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")

# A shell starts a background job with Ctrl-C ignored, and several tests send one.
signal.signal(signal.SIGINT, signal.default_int_handler)

ROOT = Path(__file__).resolve().parent.parent


@pytest.fixture(scope="session")
def data():
    """The folder of real caches, images and models, which is not part of the repository."""
    folder = Path(os.environ.get("CALIB_TEST_DATA", ROOT / "../shared/data")).resolve()
    if not folder.is_dir():
        missing("the real test data is absent; set CALIB_TEST_DATA to its folder")
    return folder


def fetched(name, script):
    path = Path(os.environ.get("CALIB_MODELS", ROOT / "datasets/models")) / f"{name}.onnx"
    if not path.is_file():
        missing(f"{path.name} is absent; run: python datasets/{script}.py {name}")
    return path


@pytest.fixture(scope="session")
def resnet18():
    return fetched("resnet18", "fetch_models")


@pytest.fixture(scope="session")
def minilm():
    return fetched("minilm", "fetch_encoders")


@pytest.fixture(scope="session")
def minilm_dynamo():
    return fetched("minilm_dynamo", "fetch_encoders")


@pytest.fixture(scope="module")
def net(tmp_path_factory):
    return residual_net(tmp_path_factory.mktemp("net") / "net.onnx")


@pytest.fixture(scope="module")
def images():
    return gaussian(120, 3, 8, 8, seed=7)


@pytest.fixture(scope="module")
def table(net, images):
    return minmax(net, images)


@dataclass
class Outcome:
    code: int
    out: str
    err: str


@pytest.fixture
def cli(capsys):
    """Runs `calib ARGUMENTS` in this process."""

    def run(*arguments):
        with pytest.raises(SystemExit) as stop:
            invoke([str(argument) for argument in arguments])
        return Outcome(stop.value.code or 0, *capsys.readouterr())

    return run
