"""DeepStream's nvinfer and nvdspreprocess. Both compute `factor * (x - offsets)`, and pad with black."""

from fnmatch import fnmatchcase
from typing import Any

from calib.data.configs import Settings, refuse_unknown
from calib.data.resize import OPENCV_BILINEAR
from calib.errors import notify, option, warn
from calib.files import PathLike
from calib.text import some

Group = dict[str, Any]
Groups = dict[str, Group]

# NvBufSurfTransform_Inter. Values 2 to 5 are other filters on a GPU than on a Jetson's VIC, so these only come close.
FILTERS = ("nearest", OPENCV_BILINEAR, OPENCV_BILINEAR, "box", "lanczos", "nearest", "nearest")

_SHARED = ("maintain-aspect-ratio", "symmetric-padding", "scaling-filter", "network-input-order")
# In nvinfer's order of precedence. Each starts with channels, height and width, whatever the layout.
_SIZES = ("infer-dims", "uff-input-dims", "input-dims")
_NVINFER = ("net-scale-factor", "offsets", "model-color-format", "input-tensor-from-meta", *_SIZES)
_NVDSPREPROCESS = ("network-input-shape", "network-color-format", "processing-height", "processing-width")
# In [user-configs], these belong to the library of TAO's custom preprocessing sample.
_TAO = ("scale-type", "scaling-filter", "affine-matrix")
# These pick the frames of a clip, so they do nothing to a tensor of one image.
_OF_CLIPS = ("depth", "stride", "subsample")
# NvDsDataType. Float16 is 5 in older releases, and 7 in newer ones.
_FLOAT_TYPES = (0, 5, 7)
# These pick the streams and the regions of them that the model gets, or a library.
_SELECTORS = """
    process-mode process-on-* operate-on-* input-object-m* src-ids roi-params-src-* custom-lib-path
    custom-tensor-preparation-function custom-input-transformation-function
"""
# These concern the model, its engine, its outputs or the pipeline.
_UNRELATED = """
    enable *unique-id *unique-ids gpu-id *interval batch-size workspace-size *-pool-size *-compute-hw *-memory-type
    auto-inc-mem max-gpu-mem-per enable-dla use-dla-core network-mode network-type is-classifier strongly-typed
    force-implicit-batch-dim layer-device-precision dynamic-properties warmup-engine stabilize-buffer-count
    onnx-file model-file proto-file uff-file uff-input-order uff-input-blob-name tlt-* model-engine-file model-cache
    int8-calib-file labelfile-path custom-network-config engine-create-func-name parse-* *output-* op-tensor-files
    dump-* ip-tensor-file num-detected-classes classifier-* segmentation-* cluster-mode enable-dbscan *threshold*
    filter-out-class-ids crop-objects-to-roi-boundary tensor-name draw-roi roi-color
"""


def settings(groups: Groups, path: PathLike) -> Settings:
    is_nvdspreprocess = "user-configs" in groups or groups["property"].keys() & _NVDSPREPROCESS
    # An empty value counts as absent.
    properties, user = (
        {key: value for key, value in groups.get(name, {}).items() if value != ""}
        for name in ("property", "user-configs")
    )
    if "mean-file" in properties | user:
        raise ValueError(
            "'mean-file' holds a mean for each pixel, but calib supports only one for each channel"
        )
    result = _nvdspreprocess(properties, user) if is_nvdspreprocess else _nvinfer(properties)
    result |= {"divide": 1} | (_tao_geometry(user) if _is_tao(user) else _geometry(properties, path))
    # YAML's aliases can repeat one group any number of times.
    distinct = {id(group): group for name, group in groups.items() if name.startswith("group-")}
    streams = [key for group in distinct.values() for key in group]
    _check_keys(streams, ())
    is_whole_frame = properties.get("process-mode") == "1"
    keys = [key for key in (*properties, *streams) if not (key == "process-mode" and is_whole_frame)]
    if ignored := [key for key in dict.fromkeys(keys) if _is_among(key, _SELECTORS)]:
        notify(
            f"{path}: calib ignores {some(ignored)}, because it takes whole images and loads no library. "
            "If the model sees regions or detected objects, calibrate on crops of those."
        )
    return result


def _nvinfer(properties: Group) -> Settings:
    if _choice(properties, "input-tensor-from-meta"):
        raise ValueError("with 'input-tensor-from-meta', nvdspreprocess prepares the input. Give its config")
    _check_keys(list(properties), (*_SHARED, *_NVINFER))
    result = _numbers_of({"net-scale-factor": "1"} | properties, "net-scale-factor")
    result["bgr"] = _choice(properties, "model-color-format", 3) == 1
    if key := next(filter(properties.get, _SIZES), None):
        result["size"] = _image_size(key, _numbers(properties, key)[: None if key == "infer-dims" else 3])
    return result


def _nvdspreprocess(properties: Group, user: Group) -> Settings:
    _check_keys(list(properties), (*_SHARED, *_NVDSPREPROCESS, "tensor-data-type"))
    refuse_unknown(user, ("pixel-normalization-factor", "offsets", *_TAO, *_OF_CLIPS))
    if _choice(properties, "tensor-data-type", 8) not in _FLOAT_TYPES:
        raise ValueError("'tensor-data-type' is not float32 or float16, so a custom library makes the tensor")
    shape = _numbers(properties, "network-input-shape")[1:]
    is_channels_last = _choice(properties, "network-input-order")
    size = _image_size("network-input-shape", shape[-1:] + shape[:-1] if is_channels_last else shape)
    for key, length in zip(("processing-height", "processing-width"), size, strict=True):
        if key in properties and _numbers(properties, key) != [length]:
            raise ValueError(f"'{key}' differs from the {length:g} of 'network-input-shape'")
    is_bgr = _choice(properties, "network-color-format", 3) == 1
    numbers = _numbers_of(user, "pixel-normalization-factor", per_channel=_is_tao(user))
    if is_bgr and _is_tao(user):  # That library normalises before it orders the channels.
        numbers = {key: each[::-1] for key, each in numbers.items()}
    return numbers | {"bgr": is_bgr, "size": size}


def _is_tao(user: Group) -> bool:
    return any(key in user for key in _TAO)


def _tao_geometry(user: Group) -> Settings:
    """That library resizes the frame itself. Its `affine-matrix` applies only under `scale-type` 2."""
    is_centred = _choice({"scale-type": "1"} | user, "scale-type")
    is_bilinear = _choice(user, "scaling-filter", 3) == 1
    return {
        "resize": "letterbox" if is_centred else "stretch",
        "interpolation": OPENCV_BILINEAR if is_bilinear else "nearest",
    }


def _geometry(properties: Group, path: PathLike) -> Settings:
    resize = "stretch"
    if _choice(properties, "maintain-aspect-ratio"):
        resize = "letterbox" if _choice(properties, "symmetric-padding") else "letterbox-corner"
    number = _choice(properties, "scaling-filter", len(FILTERS))
    if 2 <= number <= 5:
        warn(
            f"{path}: 'scaling-filter' {number} depends on the hardware, and calib's nearest match is "
            f"{FILTERS[number]}. Choose another with {option('interpolation')}."
        )
    return {"resize": resize, "interpolation": FILTERS[number]}


def _check_keys(keys: list[str], understood: tuple[str, ...]) -> None:
    refuse_unknown((key for key in keys if not _is_among(key, _SELECTORS + _UNRELATED)), understood)


def _is_among(key: str, patterns: str) -> bool:
    return any(fnmatchcase(key.replace("_", "-"), pattern) for pattern in patterns.split())


def _numbers_of(group: Group, factor_key: str, *, per_channel: bool = False) -> Settings:
    factors = _numbers(group, factor_key)
    if 0 in factors or (len(set(factors)) > 1 and not per_channel):
        raise ValueError(f"'{factor_key}' must be one number, and not zero")
    return {"std": [1 / each for each in factors], "mean": _numbers({"offsets": "0"} | group, "offsets")}


def _image_size(key: str, shape: list[float]) -> tuple[float, float]:
    if len(shape) != 3 or shape[0] not in (1, 3):
        raise ValueError(f"'{key}' is not the shape of one grey or colour image")
    return shape[1], shape[2]


def _choice(group: Group, key: str, count: int = 2) -> int:
    """A switch or an enumeration, which is 0 by default."""
    text = str(_text(group, key) if key in group else 0).lower()
    number = {"false": "0", "true": "1"}.get(text, text)
    if number not in map(str, range(count)):
        raise ValueError(f"'{key}' is '{text}', but calib supports only 0 to {count - 1}")
    return int(number)


def _numbers(group: Group, key: str) -> list[float]:
    text = _text(group, key)
    try:
        return [float(each) for each in text.split(";")]
    except ValueError:
        raise ValueError(f"{key} is '{text}', but it must be numbers separated by semicolons") from None


def _text(group: Group, key: str) -> str:
    """A value, with a YAML list written as the key file would."""
    parts = group[key] if isinstance(group[key], list) else [group[key]]
    if not all(isinstance(part, str) for part in parts):
        raise ValueError(f"'{key}' holds more than a value or a list of values")
    return ";".join(parts).strip("\"'; ")
