import subprocess
import sys
from pathlib import Path

import pytest

import calib
from calib import CalibError
from calib.files import read_bytes, write_bytes

STATISTICS = Path(__file__).parent / "stats/stored/version-1.npz"
WRITE = "import calib, sys; s = calib.Statistics.read(sys.argv[1]); what = {what}; {sabotage}; what.write(sys.argv[2])"
# A limit on file size fails a write partway, as a full disk does.
FULL_DISK = "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (20, 20))"
KILL = "import os; os.fsync = lambda _: os.kill(os.getpid(), 9)"


@pytest.mark.parametrize("what", ["s", "s.table()"])
@pytest.mark.parametrize("sabotage", [FULL_DISK, KILL], ids=["full disk", "kill"])
def test_a_failed_write_leaves_the_old_file_whole(tmp_path, what, sabotage):
    old = tmp_path / "old"
    old.write_text("precious")
    command = [sys.executable, "-B", "-c", WRITE.format(what=what, sabotage=sabotage), STATISTICS, old]
    result = subprocess.run(command, capture_output=True, text=True, cwd=Path(calib.__file__).parent.parent)
    assert old.read_text() == "precious"
    if sabotage == KILL:
        assert result.returncode == -9
    else:
        assert "old cannot be written (File too large)" in result.stderr
        assert list(tmp_path.iterdir()) == [old]


def test_a_link_and_the_permissions_survive_a_write(tmp_path):
    (real := tmp_path / "real").touch(0o600)
    (link := tmp_path / "link").symlink_to(real)
    write_bytes(link, b"new")
    assert (link.is_symlink(), real.read_bytes(), real.stat().st_mode & 0o777) == (True, b"new", 0o600)


def test_a_file_above_the_limit_is_refused(tmp_path):
    (tmp_path / "big").write_bytes(bytes(2**20 + 1))
    with pytest.raises(CalibError, match="limit of 1 MiB"):
        read_bytes(tmp_path / "big", 2**20)
