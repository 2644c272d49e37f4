import pytest
from PIL import Image

from calib import BatchStream, CalibError, CalibWarning, Preprocess

NVDSPREPROCESS = """[property]
enable=1
    # 0=NCHW, 1=NHWC
network-input-shape= 8;3;368;640
processing-width=640
network-color-format=1
custom-lib-path=libcustom2d_preprocess.so
[user-configs]
pixel-normalization-factor=0.25
#mean-file=
offsets=
[group-0]
src-ids=0;1
roi-params-src-0=0;0;9;9
"""
NVDSPREPROCESS_YAML = """property:
  network-input-shape: 8;368;640;3
  network-input-order: 1
  network-color-format: 1
  custom-lib-path: libcustom2d_preprocess.so
user-configs:
  pixel-normalization-factor: 25e-2
group:
  - src-ids: 0;1
    roi-params-src-0: 0;0;9;9
"""


@pytest.fixture
def read(tmp_path):
    def read(text, encoding="utf-8"):
        (tmp_path / "config.txt").write_bytes(text.encode(encoding))
        return Preprocess.read(tmp_path / "config.txt")

    return read


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize(
    "text",
    [
        "[property]\r\nnet-scale-factor = 0.5\r\n  offsets=10;20;30;\r\n# 1 is BGR\r\nmodel-color-format=0\r\n"
        "model-color-format=1 # The last one wins.\r\nmaintain-aspect-ratio=1\r\ntlt-model-key=9%\r\n"
        "[class-attrs-all]\r\noffsets=9\r\n",
        "%YAML:1.0\nproperty:\n  net-scale-factor: 0.5\t\n  offsets: 10;20;30\n  model-color-format: 1\n"
        "  int8-calib-file:\n  maintain-aspect-ratio: true\nother:\n  offsets: 9\n",
        "---\nproperty:\n  offsets:\n    - 10\n    - 20\n    - 30\n  net-scale-factor: '0.5'\n"
        "  model-color-format: 1\n  maintain-aspect-ratio: 1\n",
        "property: {offsets: [10, 20, 30], net-scale-factor: .5, model-color-format: 1, maintain-aspect-ratio: 1}",
    ],
)
def test_nvinfer_as_a_key_file_or_yaml(tmp_path, read, text, encoding):
    Image.new("RGB", (8, 4), (255, 51, 0)).save(tmp_path / "flat.ppm")
    read(text, encoding)
    (batch,) = BatchStream(tmp_path / "flat.ppm", preprocess=Preprocess.read(tmp_path / "config.txt", size=8))
    assert batch[0, :, 0, 0].tolist() == [-5, 15.5, 112.5]
    assert batch[0, :, 4, 0].tolist() == [-5, -10, -15]


@pytest.mark.parametrize(
    "lines",
    [
        "infer-dims=3;96;128\nnetwork-input-order=1",
        "input-dims=3;96;128;0",
        "uff-input-dims=3;96;128;1",
        "input-dims=3;5;5;0\ninfer-dims=1;96;128",
    ],
)
def test_every_size_key(read, lines):
    assert read(f"[property]\n{lines}").size == (96, 128)


def test_the_filter_is_the_deployed_one(read):
    assert read("[property]\ngpu-id=0").interpolation == "nearest"
    assert read("[property]\nscaling-filter=1").interpolation == "bilinear-opencv"
    with pytest.warns(CalibWarning, match="'scaling-filter' 4 depends on the hardware"):
        assert read("[property]\nscaling-filter=4").interpolation == "lanczos"


@pytest.mark.parametrize("text", [NVDSPREPROCESS, NVDSPREPROCESS_YAML])
def test_nvdspreprocess_with_a_note_on_its_library_streams_and_regions(read, text, caplog):
    assert read(text) == Preprocess(divide=1, std=4, bgr=True, size=(368, 640), interpolation="nearest")
    assert "ignores 'custom-lib-path', 'src-ids', 'roi-params-src-0'" in caplog.text


def test_half_precision_and_keys_that_the_stock_library_ignores(read):
    text = NVDSPREPROCESS.replace("enable=1", "tensor-data-type=7").replace("offsets=", "depth=8\nstride=1")
    assert read(text) == read(NVDSPREPROCESS)


@pytest.mark.parametrize(
    ("keys", "resize", "interpolation"),
    [
        ("scaling-filter=1", "letterbox", "bilinear-opencv"),
        ("scale-type=0\nscaling-filter=2\naffine-matrix=2;0;0;0;2;0", "stretch", "nearest"),
    ],
)
def test_the_tao_library_resizes_by_its_own_keys_and_normalises_in_rgb(read, keys, resize, interpolation):
    found = read(NVDSPREPROCESS.replace("=0.25", "=1;.5;.25").replace("offsets=", f"offsets=1;2;3\n{keys}"))
    assert (found.resize, found.interpolation) == (resize, interpolation)
    assert (found.bgr, found.mean, found.std) == (True, (3, 2, 1), (4, 2, 1))


def test_only_a_secondary_model_draws_the_note_on_objects(read, caplog):
    read("[property]\nprocess-mode=1")
    assert not caplog.text
    read("[property]\nprocess-mode=2")
    assert "calibrate on crops" in caplog.text


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("[application]\nx=1", r"\[property\] group"),
        ("[primary-gie]\nconfig-file=x.txt", "the application's config-file"),
        ("[property]\nnet-scale-factor=0,5", "net-scale-factor is '0,5'"),
        ("[property]\nnet-scale-factor=0", "'net-scale-factor' must be one number"),
        ("[property]\nnet-scale-facter=2", "Did you mean 'net-scale-factor'"),
        ("[property]\ngpu-id=0\nnet-scale-factor 2", r"line +3"),
        ("[property]\nmean-file=m.ppm", "mean-file"),
        ("[property]\nmodel-color-format=3", "'model-color-format' is '3'"),
        ("[property]\ninput-tensor-from-meta=1", "nvdspreprocess prepares the input"),
        ("[property]\ninfer-dims=96;224;224", "'infer-dims' is not the shape of one"),
        ("[property]\nenable=1\nconfig-width=1920", "'config-width'"),
        ("property:\n  offsets: [[1]]", "'offsets' holds more"),
        ("property:\n  offsets: [1\n", "line 2"),
        ("property:\n  offsets: " + "[" * 5000, "recursion"),
        ("property:\n" + "  a: 1\n" * 10**5, "no DeepStream config has 700,010 characters"),
        (NVDSPREPROCESS.replace("offsets=", "scale-type=2"), "'scale-type'"),
        (NVDSPREPROCESS.replace("#mean-file=", "mean-file=m.ppm"), "'mean-file'"),
        (NVDSPREPROCESS.replace("=0.25", "=1;2;3"), "'pixel-normalization-factor' must be one"),
        (NVDSPREPROCESS.replace("pixel-", "#"), "lacks 'pixel-normalization-factor'"),
        (NVDSPREPROCESS.replace("8;3;", "8;3;32;"), "'network-input-shape'"),
        (NVDSPREPROCESS.replace("width=640", "width=320"), "'processing-width' differs"),
        (NVDSPREPROCESS.replace("enable=1", "network-input-order=2"), "'network-input-order'"),
        (NVDSPREPROCESS.replace("enable=1", "tensor-data-type=1"), "'tensor-data-type'"),
    ],
    ids=lambda text: text[-30:],
)
def test_what_cannot_be_followed_is_refused_by_name(read, text, message):
    with pytest.raises(CalibError, match=f"config.txt.*{message}"):
        read(text)
