"""A container file of memory-mappable arrays with checksums, followed by JSON metadata.

header     HEADER, 64 bytes
arrays     raw, little-endian and contiguous, each zero-padded to a multiple of 64 bytes
metadata   {"arrays": [{"type", "shape", "checksum"}, ...], "content": ...}
"""

import json
import math
import mmap
import os
import struct
import zlib
from collections.abc import Iterable
from typing import Any, BinaryIO

import numpy as np

from nearkin.runtime.jit import kernel, unsigned
from nearkin.runtime.parallel import run_blocks
from nearkin.search.results import Matrix
from nearkin.search.validation import MAX_VALUE

MAGIC, VERSION = b"\x89nearkin index\r\n", 1

# The magic number, the version, and the metadata's CRC-32, offset and length.
HEADER = struct.Struct("<16sIIQQ24x")

ALIGNMENT = 64
DTYPES = {name: np.dtype(name).newbyteorder("<") for name in ("uint8", "int64", "float32", "float64")}

# The 64-bit words that are verified per block. A block stays in the L2 cache between the checksum and the range check.
BLOCK_WORDS = 1 << 16

# A smaller file is read instead of mapped, so that it does not stay open.
MIN_MMAP_BYTES = 1 << 24

# These constants are part of the file format and must never change.
_KEY_INCREMENT, _MULTIPLIER = np.uint64(0x9E3779B97F4A7C15), np.uint64(0xD6E8FEB86659FD93)


class NewerFormatError(Exception):
    """The file's format version is above VERSION."""


def check_format(condition: Any, message: str) -> None:
    """Raise ValueError with `message` unless `condition` is true."""
    if not condition:
        raise ValueError(message)


class ContainerWriter:
    """A writer that appends arrays to `file`, and then the metadata and the header."""

    def __init__(self, file: BinaryIO) -> None:
        self.file, self.entries = file, list[dict[str, Any]]()
        file.write(bytes(HEADER.size))

    def write_array(self, array: Matrix) -> int:
        """Write `array`, and return the ID by which the content refers to it."""
        return self.write_blocks([array])

    def write_blocks(self, blocks: Iterable[Matrix]) -> int:
        """Write the concatenation of `blocks` as one array, and return its ID."""
        row_count, word_count, checksum, pending = 0, 0, 0, b""

        def write_bytes(data: bytes) -> None:
            nonlocal word_count, checksum
            checksum += compute_checksum(np.frombuffer(data, "<u8"), word_count)
            word_count += self.file.write(data) // 8

        for block in blocks:
            pending += block.astype(DTYPES[block.dtype.name], copy=False).tobytes()
            aligned_size, row_count = len(pending) // ALIGNMENT * ALIGNMENT, row_count + len(block)
            write_bytes(pending[:aligned_size])
            pending = pending[aligned_size:]
        write_bytes(pending + bytes(-len(pending) % ALIGNMENT))
        shape = [row_count, *block.shape[1:]]
        self.entries.append({"type": block.dtype.name, "shape": shape, "checksum": checksum % 2**64})
        return len(self.entries) - 1

    def write_metadata(self, content: dict[str, Any]) -> None:
        """Complete the file: write the metadata, which includes `content`, and the header."""
        metadata, offset = json.dumps({"arrays": self.entries, "content": content}).encode(), self.file.tell()
        self.file.write(metadata)
        self.file.seek(0)
        self.file.write(HEADER.pack(MAGIC, VERSION, zlib.crc32(metadata), offset, len(metadata)))


class ContainerReader:
    """A reader that first verifies every array in `file`. A large file is mapped while any array is in use."""

    def __init__(self, file: BinaryIO, thread_count: int) -> None:
        header, file_size = file.read(HEADER.size), os.fstat(file.fileno()).st_size
        check_format(len(header) == HEADER.size and header.startswith(MAGIC), "its magic number is missing")
        _, version, crc, offset, length = HEADER.unpack(header)
        if version > VERSION:
            raise NewerFormatError(f"is in index format {version}, and this nearkin reads up to {VERSION}")
        check_format(header == HEADER.pack(MAGIC, VERSION, crc, offset, length), "its header is invalid")
        check_format(offset + length == file_size, f"it has {file_size:,} bytes; expected {offset + length:,}")
        file.seek(0)
        data = np.asarray(_MappedFile(file)) if file_size >= MIN_MMAP_BYTES else np.fromfile(file, np.uint8)
        check_format(zlib.crc32(encoded := data[offset:].tobytes()) == crc, "its metadata fails its checksum")
        metadata, start = json.loads(encoded), HEADER.size
        self.content, self._arrays = metadata["content"], list[Matrix]()
        self.max_magnitudes: list[float] = []  # by array ID; NaN if the array contains NaN
        for entry in metadata["arrays"]:
            dtype, shape = DTYPES[entry["type"]], entry["shape"]
            check_format(all(type(size) is int and size >= 0 for size in shape), "an array has an invalid shape")
            stop = start + -(-math.prod(shape) * dtype.itemsize // ALIGNMENT) * ALIGNMENT
            check_format(stop <= offset, "an array is truncated")
            values = data[start:stop].view(dtype)
            checksum, max_magnitude = _compute_checksum_and_magnitude(values, thread_count)
            check_format(checksum == entry["checksum"], "an array fails its checksum")
            self._arrays.append(values[: math.prod(shape)].reshape(shape).astype(entry["type"], copy=False))
            self.max_magnitudes.append(max_magnitude)
            start = stop
        check_format(start == offset, "its arrays do not end at the metadata offset")

    def get_array(self, array_id: int, dtypes: str, shape: tuple[int | None, ...], limit: float = MAX_VALUE) -> Matrix:
        """Return an array, after checking it against `dtypes`, `shape` and the maximum magnitude `limit`.

        `dtypes` is a space-separated list of names. None in `shape` matches any size.
        """
        array = self._arrays[array_id]
        matches_shape = array.ndim == len(shape) and all(
            expected in (None, actual) for expected, actual in zip(shape, array.shape, strict=True)
        )
        check_format(matches_shape and array.dtype.name in dtypes.split(), "an array has the wrong dtype or shape")
        check_format(self.max_magnitudes[array_id] <= limit or limit == np.inf, "a value is out of range")
        return array


class _MappedFile:
    """A read-only memory map that NumPy sees as writable. Nothing may write to it.

    Numba recompiles every kernel for read-only arrays, and Linux rejects a copy-on-write map larger than its memory.
    """

    def __init__(self, file: BinaryIO) -> None:
        self.data = np.frombuffer(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ), np.uint8)
        self.__array_interface__ = {**self.data.__array_interface__, "data": (self.data.ctypes.data, False)}


def _compute_checksum_and_magnitude(values: Matrix, thread_count: int) -> tuple[int, float]:
    words, checksums, magnitudes = values.view("<u8"), [], [0.0]

    def process_block(start: int, stop: int) -> None:
        checksums.append(compute_checksum(words[start:stop], start))
        block = words[start:stop].view(values.dtype)
        magnitudes.extend([-float(block.min()), float(block.max())])

    with np.errstate(invalid="ignore"):
        run_blocks(process_block, len(words), BLOCK_WORDS, thread_count)
    return sum(checksums) % 2**64, float(np.max(magnitudes))


def compute_checksum(words: Matrix, offset: int) -> int:
    """Return the checksum of `words`, which start at word `offset` of their array. Block checksums add modulo 2**64."""
    return int(_sum_mixed_words(np.require(words, np.uint64, ["C", "A", "W"]), offset))


@kernel
def _sum_mixed_words(words: Matrix, offset: int) -> int:
    """Sum each word mixed with its index. The mixer is a bijection, so any change to a single word is detected."""
    total, key = unsigned(0), unsigned(offset) * _KEY_INCREMENT
    for i in range(unsigned(len(words))):
        key += _KEY_INCREMENT
        bits = ((words[i] ^ words[i] >> unsigned(32)) + key) * _MULTIPLIER
        total += bits ^ bits >> unsigned(29)
    return total
