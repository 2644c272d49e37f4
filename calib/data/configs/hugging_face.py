"""Hugging Face's image processors. A key's meaning and default depend on the processor, so only known ones are read."""

import re

import numpy as np
from PIL import Image

from calib.data.configs import Settings, centre_crop, refuse_unknown
from calib.text import some

_DEFAULTS: Settings = {"do_resize": True, "do_rescale": True, "rescale_factor": 1 / 255}
_STRETCH = {"resample": 2, "default_to_square": True, "do_normalize": True}
_BICUBIC = _STRETCH | {"resample": 3, "do_center_crop": False}
_CROP = _BICUBIC | {"default_to_square": False, "do_center_crop": True}
_DPT = _STRETCH | {"resample": 3, "ensure_multiple_of": 1, "size_divisor": 1, "do_pad": False}
_DETR = _STRETCH | {"default_to_square": False, "max_size": 1333, "do_pad": True}
_MASKFORMER = _DETR | {"size_divisor": 32, "size_divisibility": 1}

# The defaults of each processor's own keys. It may have no others but `_COMMON` and `_UNRELATED`.
PROCESSORS: dict[str, Settings] = {
    **dict.fromkeys(("DINOv3ViT", "Gemma3", "LayoutLMv3", "ViT"), _STRETCH | {"do_center_crop": False}),
    "SuperPoint": _STRETCH | {"default_to_square": False, "do_normalize": False},
    "Segformer": _STRETCH,
    **dict.fromkeys(("Beit", "Blip", "OwlViT", "PPChart2Table", "Pvt", "SegGpt"), _BICUBIC),
    "Siglip": _BICUBIC | {"default_to_square": False},
    "DeiT": _BICUBIC | {"do_center_crop": True},
    "EfficientNet": _BICUBIC | {"rescale_offset": False, "include_top": True},
    **dict.fromkeys(("DPT", "PromptDepthAnything"), _DPT),
    "Chameleon": _CROP | {"resample": 1, "rescale_factor": 0.0078},
    "OneFormer": _STRETCH | {"default_to_square": False},
    **dict.fromkeys(("Bit", "ChineseCLIP", "CLIP", "Levit", "Llava"), _CROP),
    **dict.fromkeys(("MobileNetV1", "MobileNetV2"), _CROP | {"resample": 2}),
    "MobileViT": _CROP | {"do_normalize": False, "do_flip_channel_order": True, "do_flip_channels": True},
    "PoolFormer": _CROP | {"crop_pct": 0.9},
    "ConvNext": _STRETCH | {"resample": 3, "default_to_square": False, "crop_pct": 0.875},
    **dict.fromkeys(("ConditionalDetr", "DeformableDetr", "Detr", "GroundingDino", "Yolos"), _DETR),
    "RTDetr": _DETR | {"do_normalize": False, "max_size": None},
    **dict.fromkeys(("MaskFormer", "Mask2Former"), _MASKFORMER),
}
_COMMON: tuple[str, ...] = ("do_resize", "size", "crop_size", "pad_size")
_COMMON += ("do_rescale", "rescale_factor", "image_mean", "image_std")
# These concern labels, masks, text and the library itself. calib always converts to RGB.
_UNRELATED = """
    image_processor_type feature_extractor_type processor_class _processor_class _valid_processor_keys _max_size
    transformers_version do_convert_rgb data_format input_data_format return_tensors device disable_grouping
    do_reduce_labels reduce_labels num_labels ignore_index format do_convert_annotations image_seq_length
    apply_ocr ocr_lang tesseract_config repo_path class_info_file class_names metadata num_text prompt_scale_to_meter
"""
_SWITCHES = ("keep_aspect_ratio", "use_square_size")
_MULTIPLES = ("ensure_multiple_of", "size_divisor", "size_divisibility")
# From this size on, ConvNeXt's processor stretches instead of cropping.
_CONVNEXT_STRETCH_SIZE = 384
_NO_LIMIT = 2**14 - 1


def settings(stated: Settings) -> Settings:
    kind, defaults = _processor(stated)
    config = _DEFAULTS | defaults | stated
    for key in (*_COMMON, *defaults):
        if _holds_text(config.get(key)):
            raise ValueError(f"'{key}' is {config[key]!r}. Write numbers, true and false without quotes")
    if config.get("do_flip_channels", True) is not True:
        raise ValueError("transformers ignores 'do_flip_channels'. Write 'do_flip_channel_order' instead")
    if kind == "MobileViT" and config["do_normalize"]:
        raise ValueError("'do_normalize' is set, which MobileViT's processor ignores. Remove it")
    geometry = _geometry(kind, config)
    _check_fixed_size(kind, config, geometry)
    return _numbers(config) | geometry | {"interpolation": Image.Resampling(config["resample"]).name.lower()}


def _processor(stated: Settings) -> tuple[str, Settings]:
    """Which processor it is, and its defaults. Raises if the file asks for a step that this one does not have."""
    key = "image_processor_type" if "image_processor_type" in stated else "feature_extractor_type"
    kind = re.sub("(ImageProcessor|FeatureExtractor)(Fast|Pil)?$", "", stated.get(key, ""))
    if "model_type" in stated or not stated.keys() & {"image_mean", "size", "do_rescale", "do_resize"}:
        raise ValueError("it is not the preprocessor_config.json of an image model, nor timm's config.json")
    defaults = PROCESSORS.get(kind, _STRETCH) if kind else _defaults_without_a_type(stated)
    known = (*_COMMON, *defaults, *_UNRELATED.split())
    active = [
        name
        for name, value in stated.items()
        if not (value is False and (name.startswith("do_") or name in _SWITCHES))
    ]
    if kind and kind not in PROCESSORS:
        steps = [name for name in active if name not in known]
        such_as = f", with {some(steps)}," if steps else ""
        raise ValueError(f"its '{key}' {stated[key]}{such_as} has steps that calib does not support")
    refuse_unknown(active, known)
    return kind or ("ConvNext" if "crop_pct" in stated else ""), defaults


def _defaults_without_a_type(stated: Settings) -> Settings:
    """The oldest files leave the processor to the model's own config."""
    if "crop_pct" in stated:
        return PROCESSORS["ConvNext"] | {"do_center_crop": "crop_size" in stated}
    crops = stated.get("do_center_crop", "crop_size" in stated)
    if crops and isinstance(stated.get("size"), int):
        raise ValueError(
            "'size' is both sides to some processors and the shorter side to others. Add 'image_processor_type'"
        )
    defaults = _DETR if "max_size" in stated else _STRETCH
    # These mean the same to every processor that has them.
    switches = dict.fromkeys(("rescale_offset", "include_top", "do_flip_channel_order"), False)
    steps = {"do_resize": "size" in stated, "do_center_crop": crops, "do_normalize": "image_mean" in stated}
    return defaults | switches | steps


def _holds_text(value: object) -> bool:
    parts = value.values() if isinstance(value, dict) else value if isinstance(value, list) else [value]
    return any(isinstance(part, str) for part in parts)


def _numbers(config: Settings) -> Settings:
    mean, std = np.zeros(1), np.ones(1)
    if config["do_normalize"]:
        mean, std = (np.array(config[key], np.float64).ravel() for key in ("image_mean", "image_std"))
    if config["do_rescale"] and config.get("rescale_offset"):
        mean = mean + 1  # EfficientNet shifts the rescaled pixels down by 1.
    if config.get("include_top"):
        std = std * config["image_std"]  # And it divides by the deviation once more.
    return {
        "divide": 1 / config["rescale_factor"] if config["do_rescale"] else 1,
        "mean": mean.tolist(),
        "std": std.tolist(),
        "bgr": bool(config.get("do_flip_channel_order")),
    }


def _geometry(kind: str, config: Settings) -> Settings:
    crop = None
    if config.get("do_center_crop"):
        crop = _both_sides(_size(config["crop_size"], True), "crop_size")
    if not config["do_resize"]:
        if crop:
            raise ValueError(
                "'do_center_crop' is set without 'do_resize', and calib crops only as it resizes"
            )
        return {}
    size = _size(config["size"], config["default_to_square"])
    if isinstance(config["size"], int) and config.get("max_size"):
        size["longest_edge"] = config["max_size"]

    if kind == "ConvNext" and size.keys() == {"shortest_edge"} and not crop:
        crop = (size["shortest_edge"],) * 2
        if crop[0] >= _CONVNEXT_STRETCH_SIZE:
            return {"size": crop}
    elif kind == "ConvNext" or (kind == "PoolFormer" and size.keys() != {"shortest_edge"}):
        raise ValueError("'crop_pct' does not apply to these sizes. Check 'image_processor_type' and 'size'")
    if size.keys() == {"shortest_edge"}:
        side = size["shortest_edge"]
        side = int(256 / 224 * side if kind == "Levit" else side / config.get("crop_pct", 1))
        if crop:
            return centre_crop("crop", (side, side), crop, "crop_size") | {"round_down": True}
        size = {"shortest_edge": side, "longest_edge": _NO_LIMIT}
    if size.keys() == {"shortest_edge", "longest_edge"} and not crop:
        return {"resize": "fit", "size": (min(size.values()), size["longest_edge"]), "round_down": True}
    scaled = _both_sides(size, "size")
    if crop in (None, scaled):
        return {"size": scaled}
    return centre_crop("stretch", scaled, crop or scaled, "crop_size") | {"round_down": True}


def _size(given: int | list[int] | Settings, is_square: bool) -> Settings:
    if isinstance(given, int):
        return {"height": given, "width": given} if is_square else {"shortest_edge": given}
    if isinstance(given, list):
        return dict(zip(("height", "width"), given, strict=True))
    return {key: length for key, length in given.items() if length is not None}


def _both_sides(size: Settings, key: str) -> tuple[int, int]:
    if size.keys() != {"height", "width"}:
        raise ValueError(f"'{key}' gives {some(list(size))}, but calib needs a height and a width")
    return size["height"], size["width"]


def _check_fixed_size(kind: str, config: Settings, geometry: Settings) -> None:
    """calib neither rounds sizes to a multiple nor pads after normalising, so those steps must be no-ops."""
    fixed = geometry.get("size") if geometry.get("resize") != "fit" else None
    if kind == "Yolos" and geometry and not fixed:
        raise ValueError("YOLOS rounds the sides that 'size' gives to multiples of 16, which calib cannot do")
    for key in _MULTIPLES:
        if config.get(key, 1) > 1 and not (fixed and all(side % config[key] == 0 for side in fixed)):
            raise ValueError(f"'{key}' rounds the sides to multiples of {config[key]}, which calib cannot do")
    if "pad_size" in config and _both_sides(_size(config["pad_size"], True), "pad_size") != fixed:
        raise ValueError("'pad_size' pads the image after normalising it, which calib cannot do")
