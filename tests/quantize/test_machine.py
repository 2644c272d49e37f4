import threading
import time

import pytest

import calib
from calib.model.load import load_model
from calib.quantize.machine import Machine


@pytest.fixture
def machine():
    return Machine.open(load_model(calib.demo().model), "cpu", 3)


def test_maps_share_their_threads(machine):
    threads = {each for _ in range(5) for each in machine.map(lambda _: threading.current_thread(), range(9))}
    assert 1 <= len(threads) <= 3


def test_a_map_that_is_left_early_leaves_no_work_running(machine):
    begun, ended = [], []

    def slow(item):
        begun.append(item)
        time.sleep(0.05 * item)
        ended.append(item)
        return item

    for item in machine.map(slow, range(100)):
        if item == 1:
            break
    assert sorted(begun) == sorted(ended)
    assert len(begun) < 10


def test_the_threads_end_with_the_machine():
    machine = Machine.open(load_model(calib.demo().model), "cpu", 1)
    (thread,) = machine.map(lambda _: threading.current_thread(), [0])
    del machine
    thread.join(30)
    assert not thread.is_alive()
