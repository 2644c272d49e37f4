"""Threads that share one iterator. Unlike `Device.map` it keeps no order, so a slow item holds up no other."""

from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import suppress
from itertools import chain
from queue import Empty, Full, Queue
from threading import Event
from typing import TypeVar

_Item = TypeVar("_Item")

_PATIENCE_SECONDS = 0.1
_ITEMS_AHEAD = 2


def share_out(items: Iterable[_Item], work: Callable[[Iterator[_Item]], None], threads: int) -> None:
    """Run `work` on each thread, over the items that it gets to first.

    A failure stops them all, and that of the earliest item is raised. The calling thread does the iterating, so
    that Ctrl-C can interrupt a read from a pipe, and a user's generator stays on the thread that made it.
    """
    waiting: Queue[tuple[int, _Item] | None] = Queue(_ITEMS_AHEAD * threads)
    stopped = Event()
    in_hand = [-1] * threads

    def own_items(thread: int) -> Iterator[_Item]:
        while not stopped.is_set():
            with suppress(Empty):
                if (entry := waiting.get(timeout=_PATIENCE_SECONDS)) is None:
                    return
                in_hand[thread], item = entry
                yield item

    def run(thread: int) -> None:
        try:
            work(own_items(thread))
        except BaseException:
            stopped.set()
            raise

    def hand_over(entry: tuple[int, _Item] | None) -> bool:
        while not stopped.is_set():
            with suppress(Full):
                waiting.put(entry, timeout=_PATIENCE_SECONDS)
                return True
        return False

    with ThreadPoolExecutor(threads, "calib") as pool:
        try:
            futures = [pool.submit(run, thread) for thread in range(threads)]
            for entry in chain(enumerate(items), [None] * threads):
                if not hand_over(entry):
                    break
            wait(futures)
        finally:
            stopped.set()
    for thread in sorted(range(threads), key=in_hand.__getitem__):
        futures[thread].result()
