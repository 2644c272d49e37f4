"""Decoding image files into pixels: height x width x (1 or 3), on a 0-255 scale whatever the depth."""

import struct
from contextlib import suppress
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image, UnidentifiedImageError

from calib.data import netpbm
from calib.errors import CalibError, option
from calib.files import PathLike, reading

Pixels = NDArray[Any]

NETPBM_SUFFIXES = (".ppm", ".pgm", ".pnm")
_OTHER_SUFFIXES = ".jpg .jpeg .png .bmp .tif .tiff .webp .gif .pbm .jfif .jp2 .avif .tga"
IMAGE_SUFFIXES = (*NETPBM_SUFFIXES, *_OTHER_SUFFIXES.split())
# An allow-list, because some of Pillow's other decoders start programs: EPS runs Ghostscript.
_COMMON_FORMATS = ("JPEG", "PNG", "BMP", "GIF", "PPM")
_RARE_FORMATS = ("TIFF", "WEBP", "JPEG2000", "AVIF", "TGA")
_TRANSPOSE_FOR_ORIENTATION = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


def read_image(path: PathLike, name: str) -> Pixels:
    """A file's first image. Its format is detected from its content, not its suffix."""
    with reading(path, name) as file:
        if file.peek(2)[:2] in netpbm.MAGICS:
            return netpbm.decode(*next(netpbm.frames(file, name)), name)
        try:
            with _opened(file) as image:
                netpbm.check_size(name, *image.size)
                return _pixels(_upright(image), name)
        except (CalibError, MemoryError):
            raise
        except UnidentifiedImageError:
            raise CalibError(
                f"{name} is not an image in a known format. Convert it to PNG or JPEG, or pass {option('skip_bad')}."
            ) from None
        except Image.DecompressionBombError as error:
            raise CalibError(f"{name} is above the limit on pixels ({error}) Shrink or tile it.") from error
        except Exception as error:  # Pillow's decoders raise many kinds.
            raise CalibError(
                f"{name} is damaged or cut off ({error}). Replace it, or pass {option('skip_bad')}."
            ) from error


def _opened(file: Any) -> Image.Image:
    try:
        return Image.open(file, formats=_COMMON_FORMATS)
    except UnidentifiedImageError:
        Image.init()
        return Image.open(file, formats=[kind for kind in _RARE_FORMATS if kind in Image.OPEN])


def _upright(image: Image.Image) -> Image.Image:
    """Not `ImageOps.exif_transpose`, which writes all tags anew and so fails on any odd one."""
    image.load()  # This rotates a TIFF, and drops its tag.
    # There may be no tag, or the EXIF may be unreadable.
    with suppress(KeyError, SyntaxError, ValueError, struct.error):
        return image.transpose(_TRANSPOSE_FOR_ORIENTATION[image.getexif()[ExifTags.Base.Orientation]])
    return image


def _pixels(image: Image.Image, name: str) -> Pixels:
    if image.mode in ("I", "F"):
        raise CalibError(
            f"{name} has 32-bit pixels, which have no standard scale. Save the samples as .npy arrays."
        )
    if image.mode.startswith("I;16"):
        return (np.asarray(image) / 257).astype(np.float32)[..., np.newaxis]
    if image.mode in ("P", "PA"):
        image = image.convert("RGBA")
    # Alpha is dropped and not blended, as the decoders in front of deployed models do.
    mode = "L" if image.mode in ("1", "L", "LA") else "RGB"
    return np.atleast_3d(np.asarray(image if image.mode == mode else image.convert(mode)))
