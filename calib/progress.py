"""The one progress bar, in a terminal or a notebook. It counts real work, and never guesses at a whole search."""

import sys
import time
import warnings
from collections.abc import Callable, Collection, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from threading import RLock
from typing import Any

Advance = Callable[[int], None]

_QUIET_SECONDS = 0.5
_COUNT = "{desc} {percentage:3.0f}%|{bar}| {n_fmt}/{total_fmt} {unit} [{elapsed}<{remaining}]"
_OPEN_COUNT = "{desc} {n_fmt} {unit} [{elapsed}]"


class _Bar:
    """Shows one task after another on the same line, once the job has proved to be long."""

    def __init__(self, job: str, stages: Collection[str]) -> None:
        self.heading, self.is_counting = job, False
        self.drawn: Any = None
        self._job, self._stages = job, list(stages)
        self._appears = time.monotonic() + _QUIET_SECONDS
        self._lock = RLock()
        self.show(job)

    def begin(self, stage: str) -> None:
        place = f" {self._stages.index(stage) + 1}/{len(self._stages)}" if stage in self._stages else ""
        self.heading = f"{self._job}{place}, {stage}"
        if not self.is_counting:
            self.show(self.heading)

    def show(self, title: str, total: int | None = None, done: int = 0, unit: str = "") -> None:
        with self._lock:
            layout = _COUNT if total else _OPEN_COUNT if unit else "{desc}"
            self._task: dict[str, Any] = {"desc": title, "total": total, "unit": unit, "bar_format": layout}
            self._done = done
            if self.drawn is not None:
                vars(self.drawn).update(self._task)
                self.drawn.reset(total)
                self.drawn.update(done)
            self.advance(0)

    def advance(self, steps: int) -> None:
        with self._lock:
            self._done += steps
            if self.drawn is not None:
                self.drawn.update(steps)
            elif time.monotonic() >= self._appears:
                self.drawn = _tqdm()(
                    initial=self._done, leave=False, miniters=0, dynamic_ncols=True, **self._task
                )

    def close(self) -> None:
        with self._lock:
            if self.drawn is not None:
                self.drawn.close()


# There is one standard error, so there is one bar, whichever thread asks for it.
_bar: _Bar | None = None


@contextmanager
def staged_progress(title: str, stages: Collection[str] = ()) -> Iterator[None]:
    """Keep the bar up for a job, whose `stages` are given in order. Every `progress_bar` inside draws on it."""
    global _bar
    is_watched = (sys.stderr and sys.stderr.isatty()) or "ipykernel" in sys.modules
    if _bar is not None or not is_watched:
        yield
        return
    _bar = bar = _Bar(title, stages)
    try:
        yield
    finally:
        _bar = None
        bar.close()


def begin_stage(stage: str) -> None:
    if bar := _bar:
        bar.begin(stage)


@contextmanager
def progress_bar(title: str, total: int | None, *, done: int = 0, unit: str = "samples") -> Iterator[Advance]:
    """Yields a function, safe to call from any thread, that moves the bar on. Of nested ones, the outer counts."""
    with staged_progress(title):
        if (bar := _bar) is None or bar.is_counting:
            yield lambda _: None
            return
        bar.is_counting = True
        bar.show(title if bar.heading == title else f"{bar.heading}: {title.lower()}", total, done, unit)
        try:
            yield bar.advance
        finally:
            bar.is_counting = False


def bar_hidden() -> AbstractContextManager[Any]:
    """Clears the bar's line for a message."""
    drawn = _bar.drawn if _bar else None
    return nullcontext() if drawn is None else drawn.external_write_mode(file=sys.stderr)


def _tqdm() -> Any:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # Without ipywidgets, a notebook gets a text bar.
        from tqdm.auto import tqdm
    return tqdm
