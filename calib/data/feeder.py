"""Turns a sample into exactly the arrays that a model takes."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from calib.data.image_input import ImageInput, frame_stated_in, settled
from calib.data.images import Pixels
from calib.data.preprocess import PRESET_HELP, Given, Preprocess
from calib.data.resize import Geometry, resized, with_channels
from calib.data.sample import Sample
from calib.data.splitting import LABELS_KEY, keys_for, lacks_batch_axis
from calib.errors import CalibError, option, warn
from calib.graph.inputs import Feeds, InputSpec, fixed_batch
from calib.text import some
from calib.usercode import FAILURES, describe_failure

_WITHOUT_MODEL = InputSpec("input", np.dtype(np.float32), None)


@dataclass(frozen=True)
class Decoded:
    """One sample's inputs, with a batch axis of 1 where the model has one.

    `geometry` says where the image lies in the frame of the model's boxes. That frame is the input, unless a second
    input makes the model scale its boxes to the original.
    """

    sample: Sample
    feeds: Feeds
    geometry: Geometry | None = None

    @property
    def is_one_row(self) -> bool:
        """False for a whole input, which has no batch axis to fill."""
        return all(array.shape[:1] == (1,) for array in self.feeds.values())


@dataclass(frozen=True)
class Feeder:
    """`given` is the user's preprocessing. Without `inputs`, images become float32 NCHW, and arrays stay as given."""

    given: Given | None
    inputs: tuple[InputSpec, ...] = ()

    @cached_property
    def preprocess(self) -> Preprocess | Callable[..., Any] | None:
        """What is done to an image: the user's preprocessing, completed by what the model states."""
        return self.given if callable(self.given) else settled(self.given, self.inputs)

    def check(self) -> None:
        """Raise now if images cannot be fed, or it would look like one bad sample."""
        if not callable(self.preprocess):
            _ = self.image

    def decode(self, sample: Sample) -> Decoded:
        content = sample.load()
        if isinstance(content, dict):
            feeds = self._conformed(content, sample.name)
            return Decoded(sample, feeds, frame_stated_in(feeds, None))
        original = (content.shape[0], content.shape[1])
        if callable(self.preprocess):
            feeds = self._conformed(self._by_function(content, sample.name), sample.name)
            return Decoded(sample, feeds, frame_stated_in(feeds, original))
        geometry = self._geometry(original)
        feeds = self.normalised(self._fitted(content)) | self.image.described(geometry)
        return Decoded(sample, feeds, self.image.frame_of_boxes(geometry))

    def feeds(self, sample: Sample) -> Feeds:
        return self.decode(sample).feeds

    def pixels(self, sample: Sample) -> Pixels:
        """An image at the model's size, as height x width x channels, still RGB and on a 0-255 scale."""
        content = sample.load()
        if isinstance(content, dict):
            raise CalibError(
                f"{sample.name} holds arrays, not an image. Give images and arrays in separate runs."
            )
        return self._fitted(content)

    def normalised(self, pixels: Pixels) -> Feeds:
        settings, image = self._settings, self.image
        planes = pixels.transpose(2, 0, 1)[:: -1 if settings.bgr else 1].astype(np.float32, order="C")
        divide, mean, std = (np.array(each, np.float32).reshape(-1, 1, 1) for each in settings.numbers)
        planes /= divide
        planes -= mean
        planes /= std
        if image.spec.dtype.kind != "f":
            planes = np.rint(planes)
        array = planes.transpose(1, 2, 0) if image.axes.endswith("C") else planes
        if image.axes in ("NCHW", "NHWC"):
            array = array[np.newaxis]
        return {image.spec.name: np.ascontiguousarray(array, image.spec.dtype)}

    @cached_property
    def image(self) -> ImageInput:
        """The input that takes the image. Raises if the preprocessing cannot make it."""
        preprocess = self._settings
        image = ImageInput.among(self.inputs or [_WITHOUT_MODEL])
        image.check(preprocess, is_of_a_model=bool(self.inputs))
        return image

    def pass_size(self, example: Sample | None) -> int | None:
        """How many samples the model requires per run. It is 1 where a sample is a whole input, as in CHW."""
        batch = fixed_batch(self.inputs)
        if batch and batch > 1:
            if isinstance(self.preprocess, Preprocess):
                return batch if self.image.axes.startswith("N") else 1
            with suppress(CalibError):  # A bad example is reported when it is read.
                if example and all(array.shape[:1] == (batch,) for array in self.feeds(example).values()):
                    return 1
        return batch

    @property
    def _settings(self) -> Preprocess:
        if not isinstance(self.preprocess, Preprocess):
            raise CalibError(
                "The images need preprocessing, which the model does not state and which cannot be guessed safely. "
                f"Choose {option('preset')} {PRESET_HELP}; or give {option('divide')}, {option('mean')} and "
                f"{option('std')}; or give a config file or a function as {option('preprocess')}."
            )
        return self.preprocess

    def _fitted(self, pixels: Pixels) -> Pixels:
        settings, image = self._settings, self.image
        channels = image.size_of("C") or (
            3 if self.inputs or len(max(settings.numbers, key=len)) > 1 else None
        )
        pixels = with_channels(pixels, channels or pixels.shape[2])
        geometry = self._geometry((pixels.shape[0], pixels.shape[1]))
        return resized(pixels, geometry, fill=settings.fill, interpolation=settings.interpolation)

    def _geometry(self, original: tuple[int, int]) -> Geometry:
        settings, height, width = self._settings, self.image.size_of("H"), self.image.size_of("W")
        if not (settings.size or height or width):
            return Geometry.of(original, original, "stretch")
        size = settings.size or (height or original[0], width or original[1])
        return Geometry.of(original, size, settings.resize, settings.crop_fraction, settings.round_down)

    def _by_function(self, pixels: Pixels, name: str) -> Feeds:
        assert callable(self.preprocess)
        try:
            result = self.preprocess(with_channels(pixels, 3).copy())
            named = result if isinstance(result, Mapping) else {"": result}
            # Copies, since the function may fill the same array again for the next image.
            return {key: np.asarray(value).copy() for key, value in named.items()}
        except FAILURES as error:
            cause = describe_failure(error)
            raise CalibError(f"{name}: the preprocessing function failed: {cause}.") from error

    def _conformed(self, arrays: Feeds, name: str) -> Feeds:
        keys = [key for key in arrays if key != LABELS_KEY] or list(arrays)
        if not self.inputs:
            return {key or _WITHOUT_MODEL.name: arrays[key][np.newaxis] for key in keys}
        try:
            used = keys_for(self.inputs, arrays)
            feeds = {spec.name: _as_input(arrays[key], spec, self.inputs) for spec, key in used.items()}
        except CalibError as error:
            raise CalibError(f"{name} {error}") from None
        if unused := [key for key in keys if key not in used.values()]:
            warn(f"Ignoring the data under {some(unused)}, because the model has no such input.")
        return feeds


def _as_input(array: NDArray[Any], spec: InputSpec, inputs: tuple[InputSpec, ...]) -> NDArray[Any]:
    """Add the batch axis unless the sample is a whole input already, and cast by value."""
    if array.dtype.kind not in "biuf":
        raise CalibError(f"holds {array.dtype} values for the input {spec}. Give numbers.")
    if lacks_batch_axis(array.shape, spec, inputs):
        array = array[np.newaxis]
    if array.dtype.kind == "f" and np.isnan(array).any():
        raise CalibError(
            f"holds NaN for the input '{spec.name}'. Fix the data, or pass {option('skip_bad')}."
        )
    with np.errstate(over="ignore", invalid="ignore"):
        cast = array.astype(spec.dtype, order="C", copy=False)
    if cast is not array:
        kept = np.isinf(cast) == np.isinf(array) if spec.dtype.kind == "f" else cast == array
        if not kept.all():
            raise CalibError(f"holds values that do not fit the input {spec}. Check how they were made.")
    return cast
