"""timm's `pretrained_cfg`, as its evaluation transform follows it."""

from calib.data.configs import Settings, centre_crop, refuse_unknown

_DEFAULTS: Settings = {"interpolation": "bicubic", "crop_pct": 0.875, "crop_mode": "center"}
_MODES = {"center": "crop", "squash": "stretch"}
_UNDERSTOOD = (*_DEFAULTS, "input_size", "mean", "std")
# timm uses the test_ keys only when asked to.
_UNRELATED = """
    test_input_size test_crop_pct min_input_size fixed_input_size url file hf_hub_id hf_hub_filename source
    architecture tag custom_load num_classes num_features global_pool label_offset label_names label_descriptions
    pool_size test_pool_size first_conv classifier license description origin_url paper_name paper_ids notes
"""


def settings(stated: Settings) -> Settings:
    refuse_unknown(stated, (*_UNDERSTOOD, *_UNRELATED.split()))
    config = _DEFAULTS | stated
    if config["crop_mode"] not in _MODES:
        raise ValueError(f"'crop_mode' is '{config['crop_mode']}', but calib supports only center and squash")
    if len(config["input_size"]) != 3 or config["input_size"][0] not in (1, 3):
        raise ValueError(f"'input_size' is {config['input_size']}, which is not one grey or colour image")
    _, rows, columns = config["input_size"]
    scaled = (int(rows / config["crop_pct"]), int(columns / config["crop_pct"]))
    geometry = centre_crop(_MODES[config["crop_mode"]], scaled, (rows, columns), "input_size")
    return geometry | {key: config[key] for key in ("mean", "std", "interpolation")}
