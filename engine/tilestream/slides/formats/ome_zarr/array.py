"""One Zarr array of bytes: where its chunks are, and how they are decoded.

zarr parses the metadata and names the chunks. Its own read path is not used, because it runs every chunk through one
event loop, cannot tell a missing chunk from a black one, and reads past the end of a truncated Blosc chunk.
"""

import json
import math
import struct
from collections.abc import Callable, Sequence
from typing import Any

import imagecodecs
import numpy as np
import zarr
from numcodecs.checksum32 import CRC32C
from numpy.typing import NDArray
from zarr.storage import MemoryStore, StorePath

from ....core import limits
from ....core.arrays import Pixels
from ....core.errors import SlideError, one_line
from ....storage.errors import CHANGED
from ....storage.urls import Location
from ...reader import DamagedTileError
from ..unsupported import CONVERT
from .store import ARRAY_FILES, Part, read_parts

Chunk = tuple[int, ...]
"""The position of a chunk in the grid of chunks."""

_BLOSC_LENGTH = struct.Struct("<12xI")
_CHECKSUM_BYTES, _SAMPLE_BYTES = 4, 4096
_ABSENT = 2**64 - 1
_CACHED_INDEX_BYTES = 16 << 20


def _decode_blosc(data: bytes, out: Any) -> Any:
    if len(data) < _BLOSC_LENGTH.size or _BLOSC_LENGTH.unpack_from(data)[0] != len(data):
        raise ValueError("the chunk is truncated")
    return imagecodecs.blosc_decode(data, numthreads=1, out=out)


_COMPRESSORS: dict[str, Callable[..., Any]] = {
    "none": lambda data, out: data,
    "blosc": _decode_blosc,
    "zstd": imagecodecs.zstd_decode,
    "gzip": imagecodecs.gzip_decode,
    "zlib": imagecodecs.zlib_decode,
    "lz4": lambda data, out: imagecodecs.lz4_decode(data, header=True, out=out),
}


def unsupported(what: str) -> SlideError:
    return SlideError(f"OME-Zarr {what} is not supported; {CONVERT}")


class ChunkedArray:
    def __init__(self, store: Location, path: str, version: int, document: bytes) -> None:
        self._store, self._path, self._document = store, path, document
        self.metadata_file = f"{path}/{ARRAY_FILES[version]}"
        stated = json.loads(document)
        self._axis_order, self._has_checksum, self._index_is_first = list(range(len(stated["shape"]))), False, False
        self._index_checksum_bytes = 0
        # The codecs are checked first, so that zarr never loads one that is not known here.
        self.codec = self._read_zarr_2_codecs(stated) if version == 2 else self._read_codecs(stated["codecs"])
        if self.codec not in _COMPRESSORS:
            raise unsupported(f"with the codec {self.codec[:40]}")
        if stated.get("dtype") in ("<u1", ">u1"):  # Java writers state a byte order for bytes, which zarr refuses.
            stated["dtype"] = "|u1"
        array = zarr.Array.from_dict(StorePath(MemoryStore()), stated)
        if array.dtype != np.uint8:
            raise unsupported(f"with {array.dtype.name} samples")
        self.shape, self.chunk_shape, self.fill_value = array.shape, array.chunks, int(array.fill_value or 0)
        if min(self.shape + self.chunk_shape) < 1:
            raise ValueError("an array is empty")
        limits.WHOLE_PIXELS.check(math.prod(self.chunk_shape), "a chunk")
        self._key = array.metadata.encode_chunk_key
        self._per_shard = array.shards and tuple(map(int.__floordiv__, array.shards, array.chunks))
        limits.SOURCE_TILES.check(math.prod(self._per_shard or ()), "a shard")
        self._indexes: dict[str, NDArray[np.uint64] | None] = {}

    def read(self, chunks: Sequence[Chunk]) -> list[bytes | None]:
        """Return the stored bytes of each chunk, or None for a chunk that was not written."""
        parts = (
            self._parts_in_shards(chunks) if self._per_shard else [(self._file(each), None, None) for each in chunks]
        )
        # Without this check, a store that was removed or unmounted would look like one without chunks.
        *found, document = read_parts(self._store, [*filter(None, parts), (self.metadata_file, None, None)])
        if document != self._document or (self._per_shard and None in found):
            raise SlideError(CHANGED)
        answers = iter(found)
        return [next(answers) if part else None for part in parts]

    def decode(self, data: bytes) -> Pixels:
        """Return a whole chunk, or raise `DamagedTileError`."""
        try:
            data = _without_checksum(data) if self._has_checksum else data
            samples = _COMPRESSORS[self.codec](data, out=np.empty(math.prod(self.chunk_shape), np.uint8))
            stored = np.frombuffer(samples, np.uint8).reshape([self.chunk_shape[axis] for axis in self._axis_order])
        except (RuntimeError, ValueError) as error:
            raise DamagedTileError(one_line(error)) from error
        return stored.transpose([self._axis_order.index(axis) for axis in range(stored.ndim)])

    def sample(self, chunk: Chunk) -> Part:
        """A small part of the chunk's file that nearly any rewrite changes. In a shard, it is a part of the index."""
        is_at_end = self._per_shard and not self._index_is_first
        return (self._file(chunk), -_SAMPLE_BYTES, None) if is_at_end else (self._file(chunk), 0, _SAMPLE_BYTES)

    def _file(self, chunk: Chunk) -> str:
        position = tuple(map(int.__floordiv__, chunk, self._per_shard)) if self._per_shard else chunk
        return f"{self._path}/{self._key(position)}"

    def _parts_in_shards(self, chunks: Sequence[Chunk]) -> list[Part | None]:
        assert self._per_shard
        files, size = list(map(self._file, chunks)), 16 * math.prod(self._per_shard) + self._index_checksum_bytes
        indexes = dict(self._indexes)
        new = sorted({*files} - indexes.keys())
        start, stop = (0, size) if self._index_is_first else (-size, None)
        for file, data in zip(new, read_parts(self._store, [(file, start, stop) for file in new]), strict=True):
            indexes[file] = None if data is None else self._parse_index(file, data)
        self._indexes = indexes if len(indexes) * size < _CACHED_INDEX_BYTES else {}

        def part(chunk: Chunk, file: str) -> Part | None:
            if (index := indexes[file]) is None:
                return None
            offset, count = index[tuple(map(int.__mod__, chunk, index.shape))].tolist()
            return None if offset == _ABSENT else (file, offset, offset + count)

        return list(map(part, chunks, files))

    def _parse_index(self, file: str, data: bytes) -> NDArray[np.uint64]:
        assert self._per_shard
        try:
            data = _without_checksum(data) if self._index_checksum_bytes else data
            return np.frombuffer(data, "<u8").reshape(*self._per_shard, 2)
        except (RuntimeError, ValueError) as error:
            raise SlideError(f"the shard {file} is truncated or damaged; download or copy the store again") from error

    def _read_zarr_2_codecs(self, stated: dict[str, Any]) -> str:
        if stated.get("filters"):
            raise unsupported(f"with the filter {stated['filters'][0]['id'][:40]}")
        if stated["order"] == "F":
            self._axis_order.reverse()
        return (stated["compressor"] or {"id": "none"})["id"]

    def _read_codecs(self, codecs: list[Any], is_in_shard: bool = False) -> str:
        """Note how the chunks of Zarr 3 are stored, and return the name of their compressor."""
        steps: list[tuple[str, Any]] = [
            (each, {}) if isinstance(each, str) else (each["name"], each.get("configuration")) for each in codecs
        ]
        if [name for name, _ in steps] == ["sharding_indexed"] and not is_in_shard:
            sharding = steps[0][1]
            first, *rest = sharding["index_codecs"]
            if first.get("configuration", {}).get("endian") == "big" or [each["name"] for each in rest] not in (
                [],
                ["crc32c"],
            ):
                raise unsupported("with this kind of shard index")
            self._index_is_first = sharding.get("index_location") == "start"
            self._index_checksum_bytes = _CHECKSUM_BYTES * len(rest)
            return self._read_codecs(sharding["codecs"], is_in_shard=True)
        while steps[0][0] == "transpose":
            self._axis_order = [self._axis_order[axis] for axis in steps.pop(0)[1]["order"]]
        self._has_checksum = steps[-1][0] == "crc32c"
        names = [name.removeprefix("numcodecs.") for name, _ in steps[: len(steps) - self._has_checksum]]
        return "+".join(names[1:] or ["none"]) if names[0] == "bytes" else f"{'+'.join(names)} in this place"


def _without_checksum(data: bytes) -> bytes:
    return bytes(CRC32C().decode(data))
