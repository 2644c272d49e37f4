import os
import shutil

import numpy as np
import onnx
import pytest

import calib
from calib import CalibError
from calib.graph.load import load_model
from tests.support import gaussian, save_model

OWN, SHARED = "models--org--name/blobs/" + "1" * 64, "blobs/ab/" + "ab" * 32


def link(path, target):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.symlink_to(os.path.relpath(target, path.parent))


@pytest.fixture
def plain(tmp_path):
    """As Optimum saves a large model: with a Constant's tensor in the weights file too."""
    text = "g (float[N, 4] x) => (float[N, 4] y) { c = Constant<value = float {0}>() h = MatMul(x, w) y = Add(h, c) }"
    model = onnx.load(save_model(tmp_path / "m.onnx", text, w=gaussian(4, 4)))
    model.graph.node[0].attribute[0].t.CopyFrom(onnx.numpy_helper.from_array(gaussian(4), "c"))
    external = {"location": "m.data", "size_threshold": 0, "convert_attribute": True}
    onnx.save(model, tmp_path / "m.onnx", save_as_external_data=True, **external)
    return tmp_path / "m.onnx"


def cached(plain, blob, repository="models--org--name", location="m.data"):
    hub = plain.parent / "hub"
    folder = hub / repository / "snapshots/0123/onnx"
    (hub / blob).parent.mkdir(parents=True)
    shutil.copy(plain.with_name("m.data"), hub / blob)
    (hub / repository / "blobs").mkdir(parents=True, exist_ok=True)
    proto = onnx.load(plain, load_external_data=False)
    proto.graph.initializer[0].external_data[0].value = location
    (hub / repository / "blobs/2222").write_bytes(proto.SerializeToString())
    link(folder / "m.onnx", hub / repository / "blobs/2222")
    if blob == SHARED:
        link(hub / OWN, hub / SHARED)
    link(folder / "m.data", hub / (OWN if blob == SHARED else blob))
    return folder / "m.onnx"


@pytest.mark.parametrize("blob", [OWN, SHARED])
def test_a_cached_model_is_the_model_that_was_uploaded(plain, blob):
    path, samples = cached(plain, blob), gaussian(8, 4)
    assert load_model(path).sha256 == load_model(plain).sha256
    table = calib.collect(path, samples).table("minmax")
    assert dict(table) == dict(calib.collect(plain, samples).table("minmax"))
    calib.export(path, table, plain.with_name("q.onnx"))
    weights = [
        onnx.numpy_helper.to_array(each) for each in onnx.load(plain.with_name("q.onnx")).graph.initializer
    ]
    assert any(np.array_equal(each, gaussian(4)) for each in weights)
    with pytest.raises(CalibError, match="overwritten"):
        calib.export(path, table, path.with_name("m.data"))


@pytest.mark.parametrize(
    "layout",
    [
        {"blob": "../elsewhere/file"},
        {"blob": "models--org--other/blobs/1111"},
        {"blob": "blobs/ab/notes.txt"},
        {"blob": "project/blobs/1111", "repository": "project"},
        {"blob": SHARED, "location": f"../../../../{SHARED}"},
    ],
)
def test_nothing_else_can_be_reached_from_a_snapshot(plain, layout):
    with pytest.raises(CalibError, match="outside its folder"):
        load_model(cached(plain, **layout))


def test_weights_that_were_not_downloaded_are_named(plain):
    path = cached(plain, OWN)
    path.with_name("m.data").unlink()
    with pytest.raises(CalibError, match=r"m\.data' of .* is missing"):
        load_model(path)


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("vit/model.safetensors", "weights without a graph.*optimum-cli export onnx --model vit "),
        ("vit", "Hugging Face model's folder.*--model vit "),
        ("google/vit-base-1.5", "does not download.*--model google/vit-base-1.5 "),
        ("models/absent.onnx", r"no such file\. Check the path"),
    ],
)
def test_a_model_that_was_never_exported_is_named_with_the_next_step(tmp_path, monkeypatch, name, message):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "vit").mkdir()
    (tmp_path / "vit/config.json").write_text("{}")
    (tmp_path / "vit/model.safetensors").write_bytes((2).to_bytes(8, "little") + b"{}")
    with pytest.raises(CalibError, match=message):
        load_model(name)
