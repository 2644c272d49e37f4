"""A progress bar on standard error, shown where that is a terminal."""

import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from itertools import accumulate
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from rich.progress import Progress

Advance = Callable[[int], None]
# A stage may show several bars in turn, so each fills only this much of what is left of it.
_SHARE_PER_BAR = 0.8


class _Stages:
    """The one bar of a job with many stages."""

    def __init__(self, bar: "Progress", title: str, shares: Mapping[str, float]) -> None:
        self._bar, self._title, self._shares = bar, title, shares
        self._ends = dict(zip(shares, accumulate(shares.values()), strict=True))
        self._task = bar.add_task(title, total=sum(shares.values()))
        self._end = 0.0

    def begin(self, stage: str) -> None:
        end = self._ends.get(stage, self._end)
        done = max(self._bar.tasks[0].completed, end - self._shares.get(stage, end))
        self._end = max(end, done)
        self._bar.update(self._task, description=f"{self._title}: {stage}", completed=done)

    def part(self, total: int | None) -> Advance:
        left = self._end - self._bar.tasks[0].completed
        return lambda steps: self._bar.advance(
            self._task, steps * _SHARE_PER_BAR * left / total if total else 0
        )


_stages: ContextVar[_Stages | None] = ContextVar("stages", default=None)


@contextmanager
def progress_bar(title: str, total: int | None, *, done: int = 0, unit: str = "samples") -> Iterator[Advance]:
    """Yields a function, safe to call from any thread, that moves the bar on by so many units."""
    if stages := _stages.get():
        yield stages.part(total)
    elif _is_terminal():
        with _bar(unit) as bar:
            task = bar.add_task(title, total=total, completed=done)
            yield lambda steps: bar.advance(task, steps)
    else:
        yield lambda _: None


@contextmanager
def staged_progress(title: str, shares: Mapping[str, float]) -> Iterator[None]:
    """Show one bar, which every `progress_bar` inside moves on. `shares` are the stages' usual shares of the time."""
    if not _is_terminal():
        yield
        return
    with _bar(None) as bar:
        token = _stages.set(_Stages(bar, title, shares))
        try:
            yield
        finally:
            _stages.reset(token)


def begin_stage(stage: str) -> None:
    if stages := _stages.get():
        stages.begin(stage)


def _is_terminal() -> bool:
    return bool(sys.stderr and sys.stderr.isatty())


def _bar(unit: str | None) -> "Progress":
    """It shows a count and a rate of `unit`, or else a percentage."""
    from rich import progress
    from rich.console import Console
    from rich.text import Text

    class Rate(progress.ProgressColumn):
        def render(self, task: progress.Task) -> Text:
            return Text(f"{task.speed or 0:,.1f} {unit}/s", style="progress.data.speed")

    return progress.Progress(
        "{task.description}",
        progress.BarColumn(),
        *((progress.MofNCompleteColumn(), Rate()) if unit else (progress.TaskProgressColumn(),)),
        progress.TimeRemainingColumn(),
        console=Console(stderr=True),
        transient=True,
        refresh_per_second=4,
        redirect_stdout=False,
        # Stages move at different speeds, so only the whole run so far predicts the rest.
        speed_estimate_period=30 if unit else float("inf"),
    )
