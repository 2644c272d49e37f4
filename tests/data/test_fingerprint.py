import logging
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path
from threading import Lock
from types import SimpleNamespace

import numpy as np
import pytest

import calib
from calib.data.fingerprint import describe_function
from tests.support import gaussian, save_model


class Scaler:
    def __init__(self, state):
        self.state, self.lock, self.log = state, Lock(), logging.getLogger(__name__)

    def apply(self, pixels):
        return pixels, self.state


@dataclass(slots=True)
class Slotted:
    value: int


@pytest.mark.parametrize(
    "state",
    [
        lambda n: n,
        lambda n: SimpleNamespace(inner=Scaler(n)),
        lambda n: Slotted(n),
        lambda n: Path(f"mean{n}.npy"),
        lambda n: {"a", n},
        lambda n: np.full(2**19, n),
        lambda n: type("Settings", (), {"scale": n})(),
    ],
)
def test_a_bound_method_is_known_by_its_objects_state(state):
    one, same, other = (describe_function(Scaler(state(n)).apply) for n in (1, 1, 2))
    assert one == same != other


def test_a_digest_is_the_same_in_every_process_and_follows_the_users_modules(tmp_path):
    (tmp_path / "main.py").write_text(
        "import settings\nfrom calib.data.fingerprint import describe_function\n"
        "print(describe_function(lambda x: (x / settings.SCALE, settings.NAMES, settings.LOG)))"
    )

    def digest(scale):
        text = f"import logging\nSCALE, NAMES, LOG = {scale}, set('abcdef'), logging.getLogger('x')"
        (tmp_path / "settings.py").write_text(text)
        return subprocess.check_output([sys.executable, "-B", tmp_path / "main.py"])

    assert digest(255) == digest(255) != digest(127)


def test_other_plugin_references_neither_merge_nor_resume(tmp_path):
    text = "g (float[N,4] x) => (float[N,4] y) { y = custom.Scale(x) }"
    model, data = save_model(tmp_path / "m.onnx", text, domains=["custom"]), gaussian(6, 4)

    def collect(factor, shard=(0, 1), **options):
        reference = calib.plugin("Scale")(lambda x: x * factor)
        return calib.collect(
            model, calib.BatchStream(data, shard=shard), plugins=reference, threads=1, **options
        )

    collect(2, (0, 2)).write(first := tmp_path / "first.npz")
    assert calib.merge([first, collect(2, (1, 2))]).samples == 6
    with pytest.raises(calib.CalibError, match="different plugin references"):
        calib.merge([first, collect(3, (1, 2))])
    saving = {"checkpoint": tmp_path / "checkpoint", "checkpoint_seconds": 0}
    collect(2, **saving)
    with pytest.raises(calib.CalibError, match="differs in its plugin references"):
        collect(3, resume=True, **saving)
    assert collect(2, resume=True, **saving).samples == 6
