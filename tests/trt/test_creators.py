"""Against the real plugin registry of TensorRT-RTX."""

import shutil

import numpy as np
import pytest

import calib
from calib.errors import CalibError
from tests.trt.native import fields_received


def test_a_cpp_creator_from_a_library_receives_the_values(rtx, plugin_library, monkeypatch):
    monkeypatch.chdir(plugin_library.parent)
    creator = calib.plugin_creator("SsdHead", 2, library=plugin_library.name)
    values = {
        "img_size": 768,
        "variances": np.arange(8)[::2] / 10,
        "nms_topk": 400,
        "clip": True,
        "mode": "fast",
    }
    creator.create_plugin("head", calib.plugin_fields(values, creator), rtx.TensorRTPhase.BUILD)
    received = fields_received(plugin_library)
    assert received == "img_size=768 variances=0 0.2 0.4 0.6 nms_topk=400 clip=1 mode=fast/4 "


def test_an_absent_name_lists_the_candidates(rtx, plugin_library):
    with pytest.raises(CalibError, match=r"Did you mean 'SsdHead'\? It has: .*SsdHead \(version 2\)"):
        calib.plugin_creator("SSDHead", library=plugin_library)


def test_an_absent_version_lists_only_the_others_of_that_name(rtx, plugin_library):
    with pytest.raises(
        CalibError, match=r"no plugin SsdHead \(version 1\). It has: SsdHead \(version 2\)\. "
    ):
        calib.plugin_creator("SsdHead", library=plugin_library)


def test_a_second_copy_of_a_library_is_harmless(rtx, plugin_library, tmp_path):
    for path in (plugin_library, shutil.copy(plugin_library, tmp_path)):
        assert calib.plugin_creator("SsdHead", "2", library=path).name == "SsdHead"


def test_bad_libraries(rtx, tmp_path):
    library = tmp_path / "libbad.so"
    with pytest.raises(CalibError, match=r"libbad\.so: no such file"):
        calib.plugin_creator("Any", library=library)
    library.write_text("a pointer to a large file\n" * 9)
    with pytest.raises(CalibError, match=r"libbad\.so cannot be loaded \(invalid ELF header\)"):
        calib.plugin_creator("Any", library=library)


def test_without_tensorrt_it_gives_the_install_command(install):
    install()
    with pytest.raises(CalibError, match=r"not installed.*pip install tensorrt"):
        calib.plugin_creator("EfficientNMS_TRT")
