import pytest

from calib.table.targets import Feature, Release, requirements

KERNELS = Feature.INT8_ATTENTION, Feature.FP8_CONVOLUTIONS, Feature.FP8_ATTENTION_ON_ADA


@pytest.mark.parametrize(
    ("version", "opset", "features"),
    [
        ("7.2.3", 13, "TABLES DLA"),
        ("8.2", 13, "TABLES QDQ DLA"),
        ("8", 17, "TABLES QDQ DLA"),
        ("8.6.1.6", 17, "TABLES QDQ DLA"),
        ("9.2", 19, "TABLES QDQ FLOAT16_SCALES DLA"),
        ("10.0.1", 20, "TABLES QDQ FLOAT16_SCALES FP8 DLA"),
        ("10.16.1.11", None, "TABLES QDQ FLOAT16_SCALES FP8 DLA QDQ_ON_DLA"),
        ("11.3", None, "QDQ FLOAT16_SCALES FP8"),
        ("11.4.0", None, "QDQ FLOAT16_SCALES FP8"),
        ("11.4", None, "QDQ FLOAT16_SCALES FP8 DLA QDQ_ON_DLA"),
        ("11.5", None, "QDQ FLOAT16_SCALES FP8"),
    ],
)
def test_what_each_version_takes(version, opset, features):
    release = Release(version)
    assert release.newest_opset == opset
    assert [
        feature.name for feature in Feature if release.takes(feature) and feature not in KERNELS
    ] == features.split()


def test_tensorrt_rtx_has_its_own_version_numbers():
    causes = [cause for cause, _ in Release("1.7.1", rtx=True).refusals({Feature.FP8, Feature.TABLES})]
    assert causes == ["TensorRT-RTX 1.7.1 does not support calibration tables."]


def test_only_fp8_and_float16_models_have_requirements():
    assert requirements(fp8=False, fp16=False) is None
    assert "TensorRT 9 or later. For an earlier version, export" in requirements(fp8=False, fp16=True)
    assert "compute capability 8.9 or later" in requirements(fp8=True, fp16=True)
