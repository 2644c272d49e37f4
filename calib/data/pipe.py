"""Images from a pipe, whose number is not known in advance."""

import hashlib
import sys
from collections.abc import Iterator
from contextlib import nullcontext
from functools import partial
from io import BufferedReader
from typing import cast

from calib.data import netpbm
from calib.data.base import Source
from calib.data.sample import Sample
from calib.errors import CalibError
from calib.files import PathLike, reading


class Pipe(Source):
    """Netpbm images from standard input or a named pipe. Its identity covers what has been read so far."""

    has_images = True

    def __init__(self, path: PathLike, skip_bad: bool) -> None:
        super().__init__("standard input" if path == "-" else str(path), skip_bad)
        self._path, self._was_read = path, False
        self._digest = hashlib.sha256()

    def samples(self) -> Iterator[Sample]:
        if self._was_read:
            raise CalibError(f"{self.name} can be read only once. Save the images to a file first.")
        if self._path == "-" and sys.stdin.isatty():
            raise CalibError("Standard input is a terminal. Pipe images in, or name a file or folder.")
        self._was_read = True
        opened = nullcontext(cast(BufferedReader, sys.stdin.buffer)) if self._path == "-" else None
        with opened or reading(self._path) as file:
            try:
                for number, (header, raster) in enumerate(netpbm.frames(file, self.name)):
                    self._digest.update(raster)
                    name = f"{self.name}[{number}]"
                    load = partial(netpbm.decode, header, raster, name)
                    yield Sample(name, load, digest=self._digest.hexdigest())
            except CalibError as error:
                self._reject(error)

    def identity(self, through: Sample | None = None) -> str:
        return through.digest if through else self._digest.hexdigest()
