import os
import subprocess
import sys

import pytest


@pytest.fixture
def calib(tmp_path):
    (tmp_path / "t.cache").write_text("TRT-8601-EntropyCalibration2\na: 3c010a14\n")

    def run(line, stdout, stderr=subprocess.PIPE):
        command = [sys.executable, "-m", "calib", *line.replace("TABLE", str(tmp_path / "t.cache")).split()]
        environment = {name: value for name, value in os.environ.items() if name != "PYTHONUNBUFFERED"}
        return subprocess.run(command, stdout=stdout, stderr=stderr, text=True, env=environment)

    return run


@pytest.fixture
def full_disk():
    if not os.path.exists("/dev/full"):  # noqa: PTH110
        pytest.skip("this system has no /dev/full")
    with open("/dev/full", "w") as file:  # noqa: PTH123
        yield file


@pytest.mark.parametrize("line", ["show TABLE", "diff TABLE TABLE --format json", "--version", "diff --help"])
def test_standard_output_on_a_full_disk_gets_one_message(calib, full_disk, line):
    result = calib(line, full_disk)
    assert result.returncode == 2
    (message,) = result.stderr.splitlines()
    assert "cannot be written (No space left on device)" in message


def test_trouble_keeps_its_exit_code_when_even_the_message_cannot_be_written(calib, full_disk):
    assert calib("show TABLE", full_disk, full_disk).returncode == 2


@pytest.mark.parametrize("line", ["show TABLE", "convert TABLE -o /dev/stdout"])
def test_a_closed_pipe_is_silent_and_not_a_finding(calib, line):
    reader, writer = os.pipe()
    os.close(reader)
    result = calib(line, writer)
    os.close(writer)
    assert (result.returncode, result.stderr) == (141, "")


def test_a_note_is_printed_once(tmp_path, cli):
    (table := tmp_path / "t").write_text("1\na: 3f000000\na: 3f800000\n")
    assert cli("diff", table, table).err.count("has several scales") == 1
