import time

import numpy as np
import pytest

import calib
from calib.graph.inputs import InputSpec
from calib.stats.counting import gpu_decoding as decoding
from calib.stats.counting.gpu_decoding import PIXELS, Decoder


@pytest.fixture
def stream(tmp_path):
    (tmp_path / "0.pgm").write_bytes(b"".join(b"P5 3 2 255 " + bytes([level] * 6) for level in range(250)))
    (tmp_path / "1.png").write_bytes(b"not an image")
    inputs = [InputSpec("x", np.dtype("f"), (None, 1, 2, 3))]
    return calib.BatchStream(tmp_path, preprocess="unit").for_inputs(inputs)


@pytest.fixture
def helped(stream, monkeypatch):
    """A decoder whose one worker has started, and the samples that this process decodes from then on."""
    decoder = Decoder(stream.data.feeder, 1)
    own, decode = [], decoding.decode
    monkeypatch.setattr(
        decoding, "decode", lambda feeder, sample: own.append(sample.index) or decode(feeder, sample)
    )
    for _ in range(300):
        own.clear()
        list(decoder.decoded(stream.data.samples()))
        if 0 not in own:
            break
        time.sleep(0.1)
    own.clear()
    yield decoder, own
    decoder.close()


def assert_decoded(samples):
    *good, bad = samples
    assert [sample.load()[PIXELS].tolist() for sample in good] == [[[[[n]] * 3] * 2] for n in range(250)]
    with pytest.raises(calib.CalibError, match=r"1\.png"):
        bad.load()


def test_workers_keep_the_order_and_leave_errors_to_this_process(stream, helped):
    decoder, own = helped
    assert_decoded(decoder.decoded(stream.data.samples()))
    assert own == [250]


def test_nothing_is_lost_when_a_worker_dies(stream, helped):
    decoder, own = helped
    for worker in decoder._workers.values():
        worker._process.kill()
        worker._process.wait()
    assert_decoded(decoder.decoded(stream.data.samples()))
    assert len(own) == 251
