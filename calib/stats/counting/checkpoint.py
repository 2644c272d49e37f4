"""Checkpoints: the statistics so far, saved now and then and when the run is told to stop."""

import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from types import FrameType

from calib.data.sample import Sample
from calib.errors import CalibError, notify, option
from calib.files import PathLike
from calib.stats.records import Provenance
from calib.stats.statistics import Statistics
from calib.text import counted
from calib.usercode import are_alike

# Ctrl-C, and what Slurm and Kubernetes send before they kill.
_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)


class Checkpoint:
    """With no path, it is never due."""

    def __init__(self, path: PathLike | None, seconds: float) -> None:
        self._path, self._seconds = path, seconds
        self._last_saved = time.monotonic()
        self._is_waiting = False
        self.stop_requested = False

    @property
    def is_due(self) -> bool:
        return self._path is not None and (
            self.stop_requested or time.monotonic() - self._last_saved >= self._seconds
        )

    def save(self, statistics: Statistics) -> None:
        assert self._path is not None
        statistics.write(self._path)
        self._last_saved = time.monotonic()
        if self.stop_requested:
            notify(
                f"Stopped after {counted(statistics.samples, 'sample')}, kept in {self._path}. "
                f"Continue with {option('resume')}."
            )

    def load(self) -> Statistics | None:
        if self._path is None:
            raise CalibError("resume needs the path of a checkpoint. Pass checkpoint= as well.")
        if not Path(self._path).exists():
            notify(f"There is no checkpoint {self._path} to resume, so the run starts from the first sample.")
            return None
        return Statistics.read(self._path)

    def check_same_run(self, saved: Provenance, now: Provenance) -> None:
        def facts(run: Provenance) -> dict[str, object]:
            return {
                "model": (run.model_sha256, list(run.left_out.values())),
                "preprocessing": run.preprocessing,
                "plugin references": "; ".join(run.references),
                "data": [(part.run, part.resume_at) for part in run.parts],
                "shard": [(part.shard, part.shards) for part in run.parts],
                f"{option('match_tensorrt')} batch size": run.replay_batch_size,
            }

        def is_same(one: object, other: object) -> bool:
            return are_alike(one, other) if isinstance(one, str) and isinstance(other, str) else one == other

        if changed := [name for name, fact in facts(saved).items() if not is_same(fact, facts(now)[name])]:
            raise CalibError(
                f"{self._path} is the checkpoint of another run, which differs in its {' and '.join(changed)}. "
                f"Repeat the first command exactly, or leave out {option('resume')} to start afresh."
            )

    def next_unless_stopped(self, flow: Iterator[Sample], default: None) -> Sample | None:
        """`next` for a pipe, which may be idle when the signal comes, or be cut off by the same Ctrl-C."""
        try:
            self._is_waiting = threading.current_thread() is threading.main_thread()
            return default if self.stop_requested else next(flow, default)
        except (KeyboardInterrupt, CalibError):
            if self.stop_requested:
                return default
            raise
        finally:
            self._is_waiting = False

    @contextmanager
    def catching_stop_signals(self) -> Iterator[None]:
        """The first signal lets the samples in flight finish, so that they can be saved. A second does not."""

        def request_stop(number: int, frame: FrameType | None) -> None:
            if self.stop_requested:
                raise KeyboardInterrupt
            self.stop_requested = True
            if self._is_waiting:
                raise KeyboardInterrupt

        can_catch = self._path is not None and threading.current_thread() is threading.main_thread()
        previous = {number: signal.signal(number, request_stop) for number in _STOP_SIGNALS if can_catch}
        try:
            yield
        finally:
            for number, handler in previous.items():
                signal.signal(number, handler)
