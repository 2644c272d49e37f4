"""Finds the installed TensorRT, captures its log, and carries errors past it."""

import logging
import platform
import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cache
from importlib import import_module
from typing import Any

from calib.errors import CalibError, notify
from calib.table.targets import Release

TENSORRT_LOG = logging.getLogger("calib.tensorrt")
# NVIDIA's `tensorrt` wheel is a shell around `tensorrt_bindings`, which can also be installed alone.
CLASSIC = ("tensorrt", "tensorrt_bindings")
RTX = ("tensorrt_rtx", "tensorrt_rtx_bindings")
INSTALL_CLASSIC = "pip install tensorrt"
INSTALL_WITH_CALIBRATORS = "pip install 'tensorrt<11'"
INSTALL_RTX = "pip install tensorrt-rtx"
# PyPI's `tensorrt` refuses to install on a Jetson.
INSTALL_ON_JETSON = "sudo apt install nvidia-jetpack  # a virtual environment needs --system-site-packages"


def release_of(trt: Any) -> Release:
    return Release(trt.__version__, rtx=trt.__name__ in RTX)


def import_tensorrt(purpose: str, *, rtx: bool | None = None) -> Any:
    """The bindings already in use, else TensorRT's, else TensorRT-RTX's. `rtx` insists on one kind."""
    broken: list[tuple[str, Exception]] = []
    names = {None: CLASSIC + RTX, False: CLASSIC, True: RTX}[rtx]
    for name in sorted(names, key=lambda name: sys.modules.get(name) is None):
        try:
            trt = import_module(name)
        except (ImportError, OSError) as error:
            if not isinstance(error, ModuleNotFoundError) or error.name != name:
                broken.append((name, error))
            continue
        # A folder that happens to be called `tensorrt` imports too, as an empty package.
        if hasattr(trt, "Builder"):
            if broken:
                other, cause = broken[0]
                notify(f"Using {release_of(trt)}, because {other} cannot be imported ({cause}).")
            return trt
    wanted, remedy = {
        None: ("TensorRT", f"{INSTALL_CLASSIC} (or, to build with no GPU, {INSTALL_RTX})"),
        False: ("TensorRT", INSTALL_WITH_CALIBRATORS),
        True: ("TensorRT-RTX", INSTALL_RTX),
    }[rtx]
    if "tegra" in platform.release() and not rtx:
        remedy = INSTALL_ON_JETSON
    advice = f"Run `calib doctor`, or: {remedy}"
    if broken:
        name, cause = broken[0]
        raise CalibError(
            f"{purpose} needs {wanted}, but {name} cannot be imported ({cause}). {advice}"
        ) from cause
    raise CalibError(f"{purpose} needs {wanted}, which is not installed. {advice}")


# TensorRT-RTX says so of every convolution whose scales are float16.
_HARMLESS = ("Converting conv activation scales to fp32.", "Converting conv weight scales to fp32.")


@dataclass
class Transcript:
    errors: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    layers: str = ""

    def cause(self) -> str:
        """The first error: later ones are its consequences."""
        return " ".join(self.errors[0].split()).rstrip(".") if self.errors else "it gave no reason"


@cache
def logger_for(trt: Any) -> Any:
    """The process's one logger: TensorRT holds on to the first that it is given, and ignores others."""

    class Logger(trt.ILogger):
        def __init__(self) -> None:
            trt.ILogger.__init__(self)
            self.transcript = Transcript()

        def log(self, severity: Any, message: str) -> None:
            for line in message.splitlines():
                TENSORRT_LOG.debug("%s", line)
            if severity.name.endswith("ERROR"):
                self.transcript.errors.append(message)
            elif severity.name == "WARNING" and not message.rstrip().endswith(_HARMLESS):
                self.transcript.warnings.append(message)
            elif message.startswith(("Layers:", "Engine Layer Information:")):
                self.transcript.layers = message

    return Logger()


def new_transcript(trt: Any) -> Transcript:
    """An empty transcript, which fills with whatever TensorRT says from now on."""
    transcript = logger_for(trt).transcript = Transcript()
    return transcript


class Failure:
    """The first thing that went wrong while TensorRT was in control. It swallows whatever its callbacks raise."""

    def __init__(self) -> None:
        self.error: BaseException | None = None

    def keep(self, error: BaseException) -> None:
        if self.error is None:
            self.error = error

    def check(self) -> None:
        if self.error is not None:
            raise self.error

    @contextmanager
    def keeping_interrupts(self) -> Iterator[None]:
        """Record the first Ctrl-C instead of raising it.

        Python raises a pending Ctrl-C on entering the next callback, before any `try` of its own.
        """
        ours = (
            threading.current_thread() is threading.main_thread()
            and signal.getsignal(signal.SIGINT) is signal.default_int_handler
        )
        if ours:
            signal.signal(signal.SIGINT, self._on_interrupt)
        try:
            yield
        finally:
            if ours:
                signal.signal(signal.SIGINT, signal.default_int_handler)

    def _on_interrupt(self, *_: object) -> None:
        self.keep(KeyboardInterrupt())
        signal.signal(signal.SIGINT, signal.default_int_handler)
