from importlib.util import find_spec

import pytest

from calib.errors import CalibError
from tests.support import missing


class WithoutTorch(pytest.Module):
    def collect(self):
        missing("PyTorch is absent; run: pip install torch")


def pytest_pycollect_makemodule(module_path, parent):
    return None if find_spec("torch") else WithoutTorch.from_parent(parent, path=module_path)


@pytest.fixture(scope="session")
def gpu():
    from calib.runtime.cuda.opening import open_context

    try:
        return open_context()
    except CalibError as error:
        pytest.skip(f"needs a GPU: {error}")


@pytest.fixture(params=["host", "gpu"])
def cuda(request):
    """A real GPU, and a stand-in that runs all but the kernels and the copies with PyTorch on the CPU."""
    from tests.runtime.cuda.host_context import HostContext

    return HostContext() if request.param == "host" else request.getfixturevalue("gpu")


@pytest.fixture
def as_device_cuda(cuda, monkeypatch):
    from calib.runtime.cuda.gpu import Gpu

    monkeypatch.setattr("calib.runtime.choice._open_cuda", lambda *settings: Gpu(cuda, *settings))
