"""However the work is split or interrupted, the table is the same. These tests start real processes."""

import os
import random
import signal
import subprocess
import sys
import time
from itertools import permutations
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import calib
from calib import CalibError, CalibWarning
from tests.support import gaussian, missing, save_model

DEMO = calib.demo()
ENTROPY = ("--method", "entropy")
ROOT = Path(calib.__file__).parent.parent
# Slow enough to be caught in the act.
PREPROCESS = """
import os, time

def unit(pixels):
    time.sleep(float(os.environ.get("DELAY", 0)))
    return pixels[None, :, :, 0].astype("float32") / 255
"""


def stream(**options):
    return calib.BatchStream(DEMO.images, **{"preprocess": "unit", "samples": 200} | options)


@pytest.fixture(scope="module")
def whole():
    return calib.collect(DEMO.model, stream())


@pytest.fixture(scope="module")
def shards():
    return [calib.collect(DEMO.model, stream(shard=(index, 3))) for index in range(3)]


def test_shards_merge_in_any_order(whole, shards):
    for order in permutations(shards):
        merged = calib.merge(order)
        assert (merged.samples, merged.halves) == (200, whole.halves)
    assert merged.table().to_bytes() == whole.table().to_bytes()


def test_shards_from_the_command_line(cli, whole, tmp_path):
    run = ("run", DEMO.model, DEMO.images, "--preset", "unit", "--samples", 200)
    for index in range(2):
        assert cli(*run, "--shard", f"{index}/2", "--stats", tmp_path / f"{index}.npz").code == 0
    assert "missing (1/2)" in cli("table", tmp_path / "0.npz", *ENTROPY, "-o", tmp_path / "t").err
    assert cli("merge", tmp_path / "1.npz", tmp_path / "0.npz", "-o", tmp_path / "all.npz").err == ""
    assert "missing" not in cli("table", tmp_path / "all.npz", *ENTROPY, "-o", tmp_path / "t").err
    assert (tmp_path / "t").read_bytes() == whole.table().to_bytes()


def test_shards_of_a_fixed_batch_model_run_the_same_passes(tmp_path):
    text = "g (float[4, 3] x) => (float[4, 3] y) { mean = ReduceMean(x) y = Sub(x, mean) }"
    model, samples = save_model(tmp_path / "m.onnx", text), gaussian(14, 3)
    parts = [calib.collect(model, calib.BatchStream(samples, shard=(index, 3))) for index in range(3)]
    assert calib.merge(parts).halves == calib.collect(model, samples).halves


def test_merging_refuses_what_does_not_belong_together(whole, shards, tmp_path):
    other_model = save_model(tmp_path / "m.onnx", "g (float[N] x) => (float[N] y) { y = Relu(x) }")
    strangers = {
        "count twice": shards[0],
        "shard 0/1 .* count twice": whole,
        "a different model": calib.collect(other_model, gaussian(2)),
        "different preprocessing": calib.collect(DEMO.model, stream(shard=(1, 3), preprocess="ssd")),
        "match.tensorrt": calib.collect(DEMO.model, stream(samples=2), match_tensorrt=True),
    }
    for message, stranger in strangers.items():
        with pytest.raises(CalibError, match=message):
            calib.merge([shards[0], stranger])
    with pytest.warns(CalibWarning, match=r"missing \(1/3\).* 67%"):
        calib.merge([shards[0], shards[2]])


def test_other_choices_from_the_same_data_merge_only_if_they_cannot_overlap(whole):
    def window(first):
        return calib.collect(DEMO.model, stream(batch_size=100, max_batches=1, first_batch=first))

    assert calib.merge([window(0), window(1)]).histograms == whole.histograms
    for other in (window(1), calib.collect(DEMO.model, stream(samples=3))):
        with pytest.raises(CalibError, match="count twice"):
            calib.merge([whole, other])


@pytest.mark.parametrize("kind", ["pictures", "arrays"])
def test_an_input_with_no_batch_axis_shards_and_halves_by_sample(tmp_path, kind):
    model = save_model(tmp_path / "m.onnx", "g (float[28, 28, 3] x) => (float[28, 28, 3] y) { y = Neg(x) }")
    np.save(tmp_path / "x.npy", gaussian(12, 28, 28, 3))
    choice = {"samples": 12, "shard": (1, 2)}
    part = calib.collect(
        model, stream(**choice) if kind == "pictures" else calib.BatchStream(tmp_path, **choice)
    )
    assert [half["y"].total // (28 * 28 * 3) for half in part.halves] == [3, 3]


def test_separate_data_sets_merge(whole):
    more = calib.collect(DEMO.model, calib.BatchStream(DEMO.heldout, preprocess="unit", samples=200))
    assert calib.merge([whole, more]).samples == 400


@pytest.mark.parametrize("stop", [signal.SIGKILL, signal.SIGINT, signal.SIGTERM])
@pytest.mark.slow
def test_a_run_stopped_at_a_random_moment_resumes(cli, whole, tmp_path, stop):
    (tmp_path / "slow.py").write_text(PREPROCESS)
    table, checkpoint = tmp_path / "t", tmp_path / "t.checkpoint"
    table.write_text("TRT-8601-EntropyCalibration2\nold: 3c010a14\n")
    run = [
        "run",
        DEMO.model,
        DEMO.images,
        "--preprocess",
        f"{tmp_path}/slow.py:unit",
        "--samples",
        "200",
        *ENTROPY,
        "-o",
        table,
    ]
    command = [sys.executable, "-m", "calib", *run, "--checkpoint-seconds", "0.05", "--threads", "2"]
    with subprocess.Popen(command, env=os.environ | {"DELAY": "0.05"}, cwd=ROOT) as process:
        while not checkpoint.exists():
            assert process.poll() is None
            time.sleep(0.01)
        time.sleep(random.random())
        process.send_signal(stop)
    assert process.returncode == (-stop if stop == signal.SIGKILL else 130)
    assert list(calib.Table.read(table)) == ["old"]
    assert 0 < calib.Statistics.read(checkpoint).samples < 200

    assert "differs in its data" in cli(*run, "--resume", "--samples", 300).err
    assert "Resuming after" in cli(*run, "--resume").err
    assert table.read_bytes() == whole.table().to_bytes()
    assert not checkpoint.exists()


@pytest.mark.parametrize("match_tensorrt", [False, True])
@pytest.mark.slow
def test_a_generator_resumes_only_on_the_same_data(tmp_path, match_tensorrt):
    def batches(seed=0, fail_at=None):
        for number in range(8):
            if number == fail_at:
                raise ConnectionError
            yield gaussian(1, 1, 28, 28, seed=seed + number) * (1 + number)

    options = {"checkpoint": tmp_path / "c", "checkpoint_seconds": 0, "match_tensorrt": match_tensorrt}
    with pytest.raises(ConnectionError):
        calib.collect(DEMO.model, batches(fail_at=5), **options)
    with pytest.raises(CalibError, match="differs in its data"):
        calib.collect(DEMO.model, batches(seed=1), resume=True, **options)
    resumed = calib.collect(DEMO.model, batches(), resume=True, **options)
    unbroken = calib.collect(DEMO.model, batches(), match_tensorrt=match_tensorrt)
    assert (resumed.halves, resumed.table().to_bytes()) == (unbroken.halves, unbroken.table().to_bytes())


def test_a_run_resumes_after_the_bad_file_is_replaced(tmp_path):
    for number in range(4):
        Image.new("L", (8, 8), number).save(tmp_path / f"{number}.png")
    (tmp_path / "3.png").write_text("damaged")
    options = {"checkpoint": tmp_path / "c", "checkpoint_seconds": 0}
    with pytest.raises(CalibError, match=r"3\.png"):
        calib.collect(DEMO.model, calib.BatchStream(tmp_path, preprocess="raw"), **options)
    Image.new("L", (8, 8), 3).save(tmp_path / "3.png")
    resumed = calib.collect(DEMO.model, calib.BatchStream(tmp_path, preprocess="raw"), resume=True, **options)
    assert resumed.histograms["image"].counts.tolist() == [784] * 4


@pytest.mark.slow
def test_ctrl_c_on_an_idle_pipe_saves_what_has_come(tmp_path):
    frames = DEMO.images.read_bytes()
    command = [
        sys.executable,
        "-m",
        "calib",
        "run",
        DEMO.model,
        "-",
        "--preset",
        "unit",
        *ENTROPY,
        "-o",
        tmp_path / "t",
    ]
    with subprocess.Popen(command, stdin=subprocess.PIPE, cwd=ROOT) as process:
        process.stdin.write(
            frames[:300_000]
        )  # More than a pipe holds, so calib is reading when this returns.
        process.stdin.flush()
        time.sleep(1)
        process.send_signal(signal.SIGINT)
        assert process.wait(60) == 130
    assert (
        b"Resuming after"
        in subprocess.run([*command, "--resume"], input=frames, capture_output=True, cwd=ROOT).stderr
    )
    assert calib.Table.read(tmp_path / "t") == calib.collect(DEMO.model, stream(samples=None)).table()


@pytest.fixture
def distributed():
    try:
        import distributed
    except ImportError:
        missing("Dask is not installed")
    return distributed


@pytest.mark.slow
def test_dask_with_a_worker_killed_midway(distributed, whole, tmp_path):
    marker = tmp_path / "killed"

    def unit_or_die(pixels):
        os.environ["DECODED"] = str(int(os.environ.get("DECODED", 0)) + 1)
        if os.environ["DECODED"] == "45" and not marker.exists():
            marker.write_text(str(os.getpid()))
            os.kill(os.getpid(), signal.SIGKILL)
        return pixels[None, :, :, 0].astype("float32") / 255

    options = {
        "n_workers": 2,
        "threads_per_worker": 1,
        "host": "127.0.0.1",
        "dashboard_address": "127.0.0.1:0",
    }
    with distributed.LocalCluster(**options) as cluster:
        found = calib.collect(DEMO.model, stream(preprocess=unit_or_die), scheduler=cluster.scheduler_address)
        with pytest.raises(CalibError, match=r"A worker failed: .*ZeroDivisionError"):
            calib.collect(DEMO.model, stream(preprocess=lambda _: 1 / 0), scheduler=cluster.scheduler_address)
    assert int(marker.read_text()) != os.getpid()
    assert "DECODED" not in os.environ
    assert (found.samples, found.halves, found.extremes) == (200, whole.halves, whole.extremes)
    assert found.table().to_bytes() == whole.table().to_bytes()


@pytest.mark.slow
def test_a_local_cluster_stops_on_ctrl_c_and_resumes(distributed, whole, tmp_path):
    (tmp_path / "slow.py").write_text(PREPROCESS)
    run = ["run", DEMO.model, DEMO.images, "--preprocess", f"{tmp_path}/slow.py:unit", "--samples", "200"]
    command = [
        sys.executable,
        "-m",
        "calib",
        *run,
        *ENTROPY,
        "-o",
        tmp_path / "t",
        "--scheduler",
        "local",
        "--threads",
        "2",
    ]
    environment = os.environ | {"DELAY": "0.05"}
    with subprocess.Popen(
        [*command, "--checkpoint-seconds", "0.05"], env=environment, cwd=ROOT, start_new_session=True
    ) as process:
        while not (tmp_path / "t.checkpoint").exists():
            assert process.poll() is None
            time.sleep(0.01)
        os.killpg(process.pid, signal.SIGINT)  # As a terminal does: to the workers too.
        assert process.wait(120) == 130
    assert (
        b"Resuming"
        in subprocess.run([*command, "--resume"], cwd=ROOT, capture_output=True, check=True).stderr
    )
    assert (tmp_path / "t").read_bytes() == whole.table().to_bytes()
