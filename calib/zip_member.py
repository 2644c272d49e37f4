"""Random access to a zip member. zipfile decompresses it from the start again for every backward seek."""

import struct
import zipfile
import zlib
from bisect import bisect_right
from collections import deque
from functools import lru_cache
from operator import attrgetter
from pathlib import Path
from threading import Lock
from typing import IO, Any, NamedTuple

from calib.files import reading

_CHUNK = 2**16
# A checkpoint takes about 50 KB. Some are spread along the member, and some kept where recent reads ended.
_MILESTONES, _RECENT = 512, 32
_LOCAL_HEADER = struct.Struct("<26xHH")
_unpacked = attrgetter("unpacked")


class _Checkpoint(NamedTuple):
    """The decompressor's state at an offset, given in both unpacked and packed bytes."""

    unpacked: int
    packed: int
    checksum: int
    inflater: Any


class ZipMember:
    """Holds no open file and no data of its own, and may be read from several threads."""

    def __init__(self, path: Path, info: zipfile.ZipInfo) -> None:
        self._path, self._info = path, info
        inflater = zlib.decompressobj(-zlib.MAX_WBITS) if info.compress_type == zipfile.ZIP_DEFLATED else None
        self._milestones = [_Checkpoint(0, 0, 0, inflater)]
        self._spacing = max(2**20, info.file_size // _MILESTONES)
        self._recent: deque[_Checkpoint] = deque(maxlen=_RECENT)
        self._lock = Lock()

    def read(self, start: int, size: int, name: str) -> bytes:
        block, offset = divmod(start, _CHUNK)
        if offset + size <= _CHUNK and (block + 1) * _CHUNK < self._info.file_size and size < _CHUNK // 8:
            return _block(self, block, name)[offset : offset + size]
        return self._read(start, size, name)

    def _read(self, start: int, size: int, name: str) -> bytes:
        with self._lock, reading(self._path, name) as file:
            if self._info.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
                with zipfile.ZipFile(file).open(self._info) as member:  # NumPy writes no such file.
                    member.seek(start)
                    return member.read(size)
            file.seek(self._info.header_offset)
            origin = sum(_LOCAL_HEADER.unpack(file.read(_LOCAL_HEADER.size))) + file.tell()
            milestone = self._milestones[bisect_right(self._milestones, start, key=_unpacked) - 1]
            place = max(
                (each for each in (milestone, *self._recent) if each.unpacked <= start), key=_unpacked
            )
            while place.unpacked < start:
                place, _ = self._advance(file, origin, place, min(start - place.unpacked, 2**20))
            place, data = self._advance(file, origin, place, size)
            if place.unpacked < self._info.file_size:
                self._recent.append(place)
            elif place.checksum != self._info.CRC:
                raise zipfile.BadZipFile(f"'{self._info.filename}' has the wrong checksum")
            return data

    def _advance(
        self, file: IO[bytes], origin: int, place: _Checkpoint, size: int
    ) -> tuple[_Checkpoint, bytes]:
        file.seek(origin + place.packed)
        if place.inflater is None:
            inflater, data = None, file.read(size)
            packed = place.packed + len(data)
        else:
            inflater, parts, missing, rest = place.inflater.copy(), [], size, b""
            while missing and not inflater.eof:
                chunk = rest or file.read(min(_CHUNK, missing + 256))
                parts.append(inflater.decompress(chunk, missing))
                missing, rest = missing - len(parts[-1]), inflater.unconsumed_tail
                if not (chunk or parts[-1]):
                    break
            data, packed = b"".join(parts), file.tell() - origin - len(rest)
        if len(data) < size:
            raise EOFError(f"'{self._info.filename}' ends early")
        place = _Checkpoint(place.unpacked + size, packed, zlib.crc32(data, place.checksum), inflater)
        if place.unpacked >= self._milestones[-1].unpacked + self._spacing:
            self._milestones.append(place)
        return place, data


@lru_cache(maxsize=32)
def _block(member: ZipMember, number: int, name: str) -> bytes:
    """Small rows share a read, since opening the file for each would take longer than all else."""
    return member._read(number * _CHUNK, _CHUNK, name)
