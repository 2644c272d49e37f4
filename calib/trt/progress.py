"""Progress notices during a long build, and cancelling it."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from threading import Event, Thread
from typing import Any

from calib.errors import notify
from calib.runtime.tensorrt.failure import Failure

NOTICE_SECONDS = 20.0


@contextmanager
def reporting_progress(trt: Any, config: Any, failure: Failure) -> Iterator[None]:
    """Periodically report which step the builder is on, and cancel it once there is a `failure`.

    The notices come from a thread, since one step can take minutes and TensorRT 8 reports none.
    """
    phases: dict[str, tuple[int, int]] = {}
    if hasattr(trt, "IProgressMonitor"):
        config.progress_monitor = _monitor = _monitor_for(trt, phases, failure)
    start, finished = time.monotonic(), Event()

    def report() -> None:
        while not finished.wait(NOTICE_SECONDS):
            steps = [
                f"{name}, step {min(done + 1, of)} of {of}" for name, (done, of) in phases.copy().items()
            ]
            notify(f"Still building after {time.monotonic() - start:.0f} s. {'; '.join(steps[-2:])}".strip())

    reporter = Thread(target=report, daemon=True)
    reporter.start()
    try:
        yield
    finally:
        finished.set()
        reporter.join()


def _monitor_for(trt: Any, phases: dict[str, tuple[int, int]], failure: Failure) -> Any:
    class Monitor(trt.IProgressMonitor):
        def phase_start(self, name: str, _parent: str | None, steps: int) -> None:
            phases[name] = (0, steps)

        def phase_finish(self, name: str) -> None:
            phases.pop(name, None)

        def step_complete(self, name: str, step: int) -> bool:
            if name in phases:
                phases[name] = (step + 1, phases[name][1])
            return failure.error is None

    return Monitor()
