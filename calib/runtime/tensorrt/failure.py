"""Carries an error or Ctrl-C past TensorRT, which swallows whatever its callbacks raise."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager


class Failure:
    """The first thing that went wrong while TensorRT was in control, if anything did."""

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
