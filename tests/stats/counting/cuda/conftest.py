from tests.runtime.cuda.fixtures import as_device_cuda, cuda, gpu, pytest_pycollect_makemodule  # noqa: F401
