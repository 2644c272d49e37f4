"""INT8 calibration for TensorRT. `__init__.pyi` lists the public API; every submodule but `plot` is private."""

import lazy_loader

from calib.version import __version__ as __version__

# Names are imported on first use, so that reading a table never waits for NumPy or ONNX Runtime.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
