"""Detects a preprocessing config's kind from its content, and calls the right reader."""

import configparser
import json
import re
from typing import Any

import yaml

from calib.data.configs import Settings, deepstream, hugging_face, timm
from calib.errors import CalibError, option
from calib.files import PathLike, read_text

# timm's JSON can describe 21,000 classes. DeepStream's files are small, and their parsers slow.
_JSON_BYTES = 2**23
_DEEPSTREAM_CHARACTERS = 2**17
_CAUSE_CHARACTERS = 600
_MALFORMED = (ValueError, TypeError, ArithmeticError, LookupError, AttributeError, RecursionError)


def read_config(path: PathLike) -> Settings:
    """The fields of `Preprocess` that the config specifies."""
    text = read_text(path, _JSON_BYTES).rstrip("\0\x1a")
    try:
        if text.lstrip().startswith("{"):
            return _from_json(json.loads(text))
        return deepstream.settings(_groups(text, str(path)), path)
    except (*_MALFORMED, configparser.Error, yaml.YAMLError) as error:
        cause = f"it lacks {error}" if isinstance(error, KeyError) else str(error)
        cause = " ".join(cause.replace('in "<unicode string>",', "at").split())[:_CAUSE_CHARACTERS]
        raise CalibError(
            f"{path} cannot be used for preprocessing: {cause}{'' if cause.endswith(('.', '?')) else '.'} "
            f"Without a config, give {option('divide')}, {option('mean')} and {option('std')}, or give a function "
            f"or a Hugging Face processor of your own as {option('preprocess')}."
        ) from error


def _from_json(config: dict[str, Any]) -> Settings:
    for nest in ("image_processor", "pretrained_cfg", "data_config"):
        config = config.get(nest, config)
    stated = {key: value for key, value in config.items() if value is not None}
    return timm.settings(stated) if "input_size" in stated else hugging_face.settings(stated)


def _groups(text: str, source: str) -> deepstream.Groups:
    """DeepStream takes the same groups of keys as a GLib key file or as YAML."""
    groups: Any = {}
    if len(text) > _DEEPSTREAM_CHARACTERS:
        raise ValueError(f"it is not JSON, and no DeepStream config has {len(text):,} characters")
    lines = [line.partition("#")[0].rstrip() for line in text.splitlines()]
    if "[property]" in map(str.lstrip, lines):
        parser = configparser.ConfigParser(strict=False, interpolation=None, default_section="")
        # To GLib an indented line is a key like any other, and not the rest of the one above.
        # Runs of blanks go too, since they take configparser quadratic time.
        parser.read_file((" ".join(line.split()) for line in lines), source)
        groups = {name: dict(parser[name]) for name in parser.sections()}
    elif any(re.match(r"\s*property\s*:", line) for line in lines):
        # NVIDIA's samples begin with OpenCV's `%YAML:1.0`, which is not YAML. BaseLoader builds only text.
        plain = "\n".join("" if line.startswith("%YAML") else line for line in lines)
        groups = yaml.load(plain.expandtabs(), yaml.BaseLoader)
    elif re.search("primary-gie|infer_config", text):
        raise ValueError(
            "it is the config of deepstream-app or nvinferserver. Give nvinfer's config instead "
            "(the application's config-file key names it), or nvdspreprocess's"
        )
    if not (isinstance(groups, dict) and isinstance(groups.get("property"), dict) and groups["property"]):
        raise ValueError(
            "it is neither a Hugging Face or timm JSON file, nor a DeepStream config with a [property] group"
        )
    groups |= {f"group-{number}": each for number, each in enumerate(groups.get("group", ()))}
    return {name: group for name, group in groups.items() if isinstance(group, dict)}
