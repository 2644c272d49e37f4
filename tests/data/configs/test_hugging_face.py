"""Our pixels against those of the real processors, from the files that they save and from older ones."""

import json

import numpy as np
import pytest
from PIL import Image

from calib import BatchStream, CalibError, Preprocess
from calib.data.configs.hugging_face import PROCESSORS
from calib.graph.inputs import InputSpec
from tests.support import missing

NUMBERS = {"image_mean": [0.5, 0.4, 0.3], "image_std": [0.2, 0.25, 0.3]}
SQUARE = {"size": {"height": 96, "width": 96}}
WITH_PILLOW = PROCESSORS.keys() - {"DINOv3ViT"}
# With their own defaults these round to a multiple or pad, and are refused. Published models state such sizes.
SIZES = {
    "LayoutLMv3": {"apply_ocr": False},
    "MobileViT": {"size": 288},
    "Yolos": SQUARE,
    "MaskFormer": SQUARE,
    "Mask2Former": SQUARE,
}


@pytest.fixture(scope="module")
def processor_of():
    try:
        import transformers
    except ImportError:
        missing("transformers is absent; pip install transformers")
    return lambda kind: getattr(transformers, f"{kind}ImageProcessorPil")


@pytest.fixture(scope="module")
def images(tmp_path_factory):
    """Noise, in which a shift of one pixel shows, at sizes whose scaled sides and offsets need rounding."""
    folder = tmp_path_factory.mktemp("images")
    for height, width in (330, 499), (501, 333), (97, 350):
        pixels = np.random.default_rng(0).integers(0, 256, (height, width, 3), np.uint8)
        Image.fromarray(pixels).save(folder / f"{height}.ppm")
    return sorted(folder.iterdir())


def assert_same_pixels(path, processor, images):
    preprocess = Preprocess.read(path)
    divide, _, std = (np.reshape(each, (-1, 1, 1)) for each in preprocess.numbers)
    for image in images:
        (found,) = BatchStream(image, preprocess=preprocess)
        with Image.open(image) as opened:
            expected = processor(opened, return_tensors="np")["pixel_values"]
        assert found.shape == expected.shape
        assert np.abs((found - expected) * divide * std).max() < 1.01


@pytest.mark.parametrize("kind", sorted(WITH_PILLOW))
def test_a_saved_processor_gives_its_own_pixels(tmp_path, processor_of, images, kind):
    processor = processor_of(kind)(**SIZES.get(kind, {}))
    processor.save_pretrained(tmp_path)
    assert_same_pixels(tmp_path / "preprocessor_config.json", processor, images)


@pytest.mark.parametrize("kind", sorted(WITH_PILLOW - {"Yolos", "MaskFormer", "Mask2Former", "RTDetr"}))
def test_an_old_file_with_bare_sizes_gets_the_processors_defaults(tmp_path, processor_of, images, kind):
    config = NUMBERS | {"size": 75, "crop_size": 64, "feature_extractor_type": f"{kind}FeatureExtractor"}
    config["apply_ocr"] = False
    (tmp_path / "p.json").write_text(json.dumps(config), encoding="utf-8-sig")
    assert_same_pixels(tmp_path / "p.json", processor_of(kind).from_dict(config), images)


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("ViT", {"size": {"height": 32, "width": 48}, "do_rescale": False, "do_normalize": False}),
        ("ViT", {"do_resize": False}),
        ("CLIP", {"resample": 0}),
        ("CLIP", {"do_center_crop": False}),
        ("ConvNext", {"size": 224}),
        ("Detr", {"size": 80, "max_size": 133}),
        ("DPT", {"size": 70, "ensure_multiple_of": 14}),
        ("EfficientNet", {"rescale_factor": 1 / 127.5, "rescale_offset": True, **NUMBERS}),
        ("MobileViT", {"size": 288, "do_flip_channel_order": False}),
        ("RTDetr", SQUARE | {"do_pad": True, "pad_size": SQUARE["size"]}),
    ],
)
def test_other_settings(tmp_path, processor_of, images, kind, options):
    processor = processor_of(kind)(**options)
    (tmp_path / "processor_config.json").write_text(f'{{"image_processor": {processor.to_json_string()}}}')
    assert_same_pixels(tmp_path / "processor_config.json", processor, images)


@pytest.mark.parametrize(
    ("kind", "options", "key"),
    [
        ("DPT", {"size": 518, "keep_aspect_ratio": True, "ensure_multiple_of": 14}, "keep_aspect_ratio"),
        ("DPT", {"size": 100, "ensure_multiple_of": 14}, "ensure_multiple_of"),
        ("Mask2Former", {}, "size_divisor"),
        ("Yolos", {}, "size"),
        ("Donut", {}, "do_thumbnail"),
        ("Sam", {}, "do_pad"),
        ("Llava", {"do_pad": True}, "do_pad"),
        ("Detr", {"pad_size": {"height": 1400, "width": 1400}}, "pad_size"),
        ("RTDetr", {"size": {"max_height": 64, "max_width": 64}}, "max_height"),
        ("MobileViT", {}, "crop_size"),
        ("CLIP", {"crop_size": {"height": 100, "width": 200}}, "crop_size"),
        ("CLIP", {"do_resize": False}, "do_center_crop"),
        ("Owlv2", {}, "image_processor_type"),
    ],
)
def test_steps_that_calib_lacks_are_refused_by_name(tmp_path, processor_of, kind, options, key):
    processor_of(kind)(**options).save_pretrained(tmp_path)
    with pytest.raises(CalibError, match=f"'{key}'.*of your own as .*preprocess"):
        Preprocess.read(tmp_path / "preprocessor_config.json")


@pytest.mark.parametrize(("kind", "options"), [("Mask2Former", {}), ("Donut", SQUARE), ("Yolos", {})])
def test_the_processor_itself_can_be_the_preprocessing(processor_of, images, kind, options):
    processor = processor_of(kind)(**options)
    with Image.open(images[0]) as opened:
        expected = processor(opened, return_tensors="np")
    inputs = [InputSpec(name, array.dtype, (None,) * array.ndim) for name, array in expected.items()]
    (found,) = BatchStream(images[0], preprocess=processor).for_inputs(inputs)
    np.testing.assert_equal(found, dict(expected) if len(inputs) > 1 else expected["pixel_values"])


@pytest.mark.parametrize(
    ("config", "expected"),
    [
        ({}, {}),
        ({"size": 224}, {"size": 224}),
        ({"do_flip_channel_order": True, "include_top": False, "size": 8}, {"size": 8, "bgr": True}),
        ({"size": 800, "max_size": 1333}, {"resize": "fit", "size": (800, 1333), "round_down": True}),
        (
            {"size": 224, "crop_pct": 0.875, "resample": 2},
            {"resize": "crop", "size": 224, "crop_fraction": 0.875, "round_down": True},
        ),
    ],
)
def test_files_that_name_no_processor(tmp_path, config, expected):
    (tmp_path / "p.json").write_text(json.dumps(NUMBERS | config))
    assert Preprocess.read(tmp_path / "p.json") == Preprocess(
        mean=[0.5, 0.4, 0.3], std=[0.2, 0.25, 0.3], **expected
    )


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{"hidden_size": 3}', "not the preprocessor_config.json"),
        ('{"size": 8, "do_normalize": true}', "lacks 'image_mean'"),
        ('{"size": 8, "crop_size": 4}', "Add 'image_processor_type'"),
        ('{"size": 8, "do_pad": true}', "'do_pad'"),
        ('{"size": 8, "do_rescale": "false"}', "'do_rescale' is 'false'"),
        ('{"size": {"shortest_edge": "8"}}', "'size' is .* without quotes"),
        ('{"size": 8, "rescale_factor": 0}', "by zero"),
        ('{"size": 8,\n}', "line [12]"),
    ],
)
def test_files_that_cannot_be_followed(tmp_path, text, message):
    (tmp_path / "p.json").write_text(text)
    with pytest.raises(CalibError, match=message):
        Preprocess.read(tmp_path / "p.json")


def test_dinov3_which_resizes_floats_in_pytorch(tmp_path, images):
    torch = pytest.importorskip("torch")
    config = NUMBERS | SQUARE | {"image_processor_type": "DINOv3ViTImageProcessorFast", "resample": 2}
    (tmp_path / "p.json").write_text(json.dumps(config | {"default_to_square": True, "crop_size": None}))

    def processor(image, **_):
        pixels = torch.tensor(np.array(image)).permute(2, 0, 1)[None] / 255
        pixels = torch.nn.functional.interpolate(pixels, (96, 96), mode="bilinear", antialias=True).numpy()
        mean, std = (np.reshape(each, (3, 1, 1)) for each in NUMBERS.values())
        return {"pixel_values": (pixels - mean) / std}

    assert_same_pixels(tmp_path / "p.json", processor, images)
