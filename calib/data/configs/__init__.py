"""Preprocessing settings from the files that users already have: one module per kind of file.

Each reader returns fields of `Preprocess`, or raises a ValueError that names the key.
"""

from collections.abc import Collection, Iterable
from typing import Any

from calib.errors import did_you_mean
from calib.text import some

Settings = dict[str, Any]


def refuse_unknown(keys: Iterable[str], understood: Collection[str]) -> None:
    if unknown := [key for key in keys if key not in understood]:
        raise ValueError(
            f"calib does not know what {some(unknown)} would do to an image.{did_you_mean(unknown[0], understood)}"
        )


def centre_crop(mode: str, scaled: tuple[int, int], kept: tuple[int, int], key: str) -> Settings:
    """Resize to `scaled` and keep the centre. The error names `key` if no single crop fraction does that."""
    fraction = kept[0] / scaled[0]
    is_in_proportion = int(kept[1] / fraction + 1e-6) == scaled[1]
    if fraction > 1 or not is_in_proportion or (mode == "crop" and kept[0] != kept[1]):
        shapes = "{}x{} of {}x{}".format(*kept, *scaled)
        raise ValueError(f"'{key}' keeps {shapes}, but calib's crops neither pad nor change the proportions")
    return {"resize": mode, "size": kept, "crop_fraction": fraction}
