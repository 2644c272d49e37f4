"""The readers as fuzz targets: whatever the bytes, nothing but `CalibError` may come out.

test_fuzz.py gives them seeded mutations. For coverage-guided fuzzing:

    pip install atheris && python -m tests.fuzz netpbm -max_total_time=180
"""

import io
import json
import sys
import tempfile
import warnings
import zipfile
from contextlib import suppress
from pathlib import Path

import numpy as np

STORED = Path(__file__).parent / "stats/stored"
PICTURE = b"P5 1 1 255 x"
BETWEEN_MEMBERS = b"\n=====\n"


def stream_of(name):
    def read(data, folder):
        import calib

        (folder / "a b.pgm").write_bytes(PICTURE)
        (folder / name).write_bytes(data)
        list(calib.BatchStream(folder / name, preprocess="unit"))

    return read


def read_labels(data, folder):
    import calib

    (folder / "a b.pgm").write_bytes(PICTURE)
    (folder / "labels").write_bytes(data)
    list(calib.BatchStream(folder / "a b.pgm", preprocess="unit", labels=folder / "labels"))


def read_text(data, folder):
    import calib

    model = {"type": "WordLevel", "vocab": {"?": 0, "a": 1}, "unk_token": "?"}
    (folder / "tokenizer.json").write_text(json.dumps({"version": "1.0", "model": model}))
    for name in ("t.csv", "t.txt"):
        (folder / name).write_bytes(data)
        list(calib.BatchStream(folder / name, 2, tokenizer=folder))


def archive_of(save):
    save(file := io.BytesIO(), x=np.ones((2, 3)), labels=[1, 2])
    return file.getvalue()


def read_config(data, folder):
    import calib

    (folder / "config").write_bytes(data)
    str(calib.Preprocess.read(folder / "config"))


def read_statistics(data, folder):
    """Bytes that are no zip archive become the members of one, or no mutation would get past the checksums."""
    import calib
    from calib.stats.checks import check

    if not data.startswith(b"PK"):
        with zipfile.ZipFile(packed := io.BytesIO(), "w") as archive:
            for name, member in zip(stored_members(), data.split(BETWEEN_MEMBERS), strict=False):
                archive.writestr(name, member)
        data = packed.getvalue()
    (folder / "s.npz").write_bytes(data)
    statistics = calib.Statistics.read(folder / "s.npz")
    statistics.table()
    check(statistics)


def stored_members():
    with zipfile.ZipFile(STORED / "version-2.npz") as archive:
        return {name: archive.read(name) for name in archive.namelist()}


TARGETS = {
    "netpbm": (
        stream_of("x.ppm"),
        [b"P6\n# c\n2 1\n255\nabcdefP2 2 1 15 3 #\n4\n", b"P5\r\n1 2\r\n1000\r\n\0a\1b", b"P3 1 1 9 1 2 3"],
    ),
    "list": (
        stream_of("list.txt"),
        [
            b'file,label\r\na b 3\n"a b.pgm",cat\n# x\n',
            "a b\t1".encode("utf-16"),
            b'sep=;\n;label;path;x\n0;3;a b.pgm;"y\nz"\n',
        ],
    ),
    "labels": (read_labels, [b"a b.pgm\t3\nc 4\n", b"7\n", b",id,target\n0,a b,3\n"]),
    "arrays": (stream_of("x.npy"), [(STORED / "samples.npy").read_bytes()]),
    "archive": (stream_of("x.npz"), [archive_of(np.savez), archive_of(np.savez_compressed)]),
    "dataset": (stream_of("data.yaml"), [b"path: .\ntrain: [a b.pgm]\nval: a b.pgm\nnames:\n  0: cat\n"]),
    "text": (read_text, [b',text,label\n0,"a, b",1\n', b"sentence1\tsentence2\na\tb\n"]),
    "config": (
        read_config,
        [
            b"[property]\nnet-scale-factor=0.5\noffsets=1;2;3\ninfer-dims=3;4;5\nscaling-filter=1\n",
            b'{"size": {"shortest_edge": 9}, "crop_size": 8, "image_mean": [1], "image_std": [2], "resample": 3}',
        ],
    ),
    "statistics": (
        read_statistics,
        [(STORED / "version-1.npz").read_bytes(), BETWEEN_MEMBERS.join(stored_members().values())],
    ),
}


def survive(target, data, folder):
    """Returns whether the bytes were accepted."""
    from calib import CalibError, CalibWarning

    with warnings.catch_warnings(), suppress(CalibError):
        warnings.simplefilter("ignore", CalibWarning)
        TARGETS[target][0](data, folder)
        return True
    return False


if __name__ == "__main__":
    import atheris

    with atheris.instrument_imports(include=["calib"]):
        pass

    with tempfile.TemporaryDirectory() as work, tempfile.TemporaryDirectory() as corpus:
        for number, seed in enumerate(TARGETS[sys.argv[1]][1]):
            Path(corpus, str(number)).write_bytes(seed)
        atheris.Setup(
            [sys.argv[0], corpus, *sys.argv[2:]], lambda data: survive(sys.argv[1], data, Path(work))
        )
        atheris.Fuzz()
