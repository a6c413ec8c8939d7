"""Reading a path or standard input as bytes, and transcoding the bytes to UTF-8."""

import codecs
import csv
import gzip
import io
import re
import sys
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

from nearkin._logging import Message, Option, log_warning, truncate_text

STDIN = Path("-")

# Unicode, and the most common code pages that Excel writes. Each additional one makes misdetection more likely.
ENCODINGS = ["ascii", "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"]
ENCODINGS += ["cp1250", "cp1251", "cp1252", "cp932", "cp949", "big5", "gb18030"]

# The maximum size that a compressed file may expand to in memory.
MAX_DECOMPRESSED_BYTES = 2 << 30

# The maximum size of a line or row of a text file. A row is never split, so this bounds the memory of a chunk.
MAX_ROW_BYTES = 32 << 20

# The size of the prefix from which the file format is detected.
PREFIX_BYTES = 1 << 16

# chardet gets at least this many bytes after the first non-ASCII byte. A whole large file would double the read time.
DETECTION_BYTES = 1 << 20

_ENCODING_OPTION = Option("encoding")
_ENCODING_ADVICE = t"Name its encoding with {_ENCODING_OPTION}."


@dataclass(kw_only=True)
class Source:
    """An open file, with the prefix that identifies its format."""

    name: str
    prefix: bytes  # Already consumed from `stream`.
    stream: IO[bytes]
    is_compressed: bool
    size_bytes: int  # 0 unless the source is an uncompressed regular file.
    is_utf8_without_bom: bool = True  # Set by `iter_utf8_chunks`.
    partial_line_bytes: int = 0  # The size of the unterminated line at the end of the last chunk.

    def iter_chunks(self, chunk_bytes: int | None, is_text: bool = False) -> Iterator[bytes]:
        """Yield whole lines, about `chunk_bytes` at a time, or everything if None. `is_text` is as for `read_all`.

        A short last chunk is appended to the previous one, so that a table's footer is entirely in the last chunk.
        """
        if chunk_bytes is None:
            yield self.read_all(is_text)
            return

        def read_chunk() -> bytes:
            chunk = self.stream.read(chunk_bytes) + self.stream.readline(chunk_bytes)
            if is_text:
                self._check_line_sizes(chunk)
            return chunk

        chunk = self.prefix + read_chunk()
        while len(next_chunk := read_chunk()) >= chunk_bytes:
            yield chunk
            chunk = next_chunk
        if chunk:
            yield chunk + next_chunk

    def read_all(self, is_text: bool = False) -> bytes:
        """Return all the bytes. If `is_text`, raise ValueError for a line longer than `MAX_ROW_BYTES`."""
        if self.size_bytes:
            self.stream.seek(0)
            content = self.stream.read(self.size_bytes)  # An explicit size avoids a second copy.
            if is_text:
                self._check_line_sizes(content)
            return content
        buffer = io.BytesIO()
        for chunk in self.iter_chunks(1 << 24, is_text):
            buffer.write(chunk)
            if self.is_compressed and buffer.tell() > MAX_DECOMPRESSED_BYTES:
                raise ValueError(
                    f"{self.name} expands to more than {MAX_DECOMPRESSED_BYTES >> 30} GB. Decompress it first."
                )
        return buffer.getvalue()

    def _check_line_sizes(self, chunk: bytes) -> None:
        """Raise ValueError for a line longer than `MAX_ROW_BYTES`. `chunk` follows the previously checked one."""
        line_start = -self.partial_line_bytes
        while True:
            window = max(line_start, 0), line_start + MAX_ROW_BYTES + 1
            if not (line_end := chunk.rfind(b"\n", *window) + 1 or chunk.rfind(b"\r", *window) + 1):
                break
            line_start = line_end
        self.partial_line_bytes = len(chunk) - line_start
        check_row_size(self.name, "line", self.partial_line_bytes)


def check_row_size(source: str, noun: str, byte_count: int) -> None:
    """Raise ValueError if `byte_count` exceeds `MAX_ROW_BYTES`. `noun` is "line" or "row"."""
    if byte_count > MAX_ROW_BYTES:
        raise ValueError(
            f"{source} has a {noun} of more than {MAX_ROW_BYTES >> 20} MB, which is the limit. "
            f"A cell may have at most {csv.field_size_limit():,} characters."
        )


@contextmanager
def open_source(path: Path) -> Iterator[Source]:
    """Open `path`, which may be `STDIN`, and decompress it if it is gzipped."""
    name = "standard input" if path == STDIN else str(path)
    with ExitStack() as stack:
        raw_stream: Any = sys.stdin.buffer if path == STDIN else stack.enter_context(path.open("rb"))
        is_gzip = raw_stream.peek(2)[:2] == b"\x1f\x8b"
        stream: Any = stack.enter_context(gzip.open(raw_stream)) if is_gzip else raw_stream
        size = 0 if is_gzip or path == STDIN or not path.is_file() else path.stat().st_size
        try:
            yield Source(
                name=name, prefix=stream.read(PREFIX_BYTES), stream=stream, is_compressed=is_gzip, size_bytes=size
            )
        except (gzip.BadGzipFile, EOFError, zlib.error) as error:
            raise ValueError(f"{name} is not a complete gzip file ({error}).") from None


def iter_utf8_chunks(source: Source, encoding: str | None, chunk_bytes: int | None) -> Iterator[bytes]:
    """Yield the chunks of `source` in UTF-8. If `encoding` is None, the first non-ASCII chunk determines it."""
    decoder = None
    try:
        for index, chunk in enumerate(source.iter_chunks(chunk_bytes, is_text=True)):
            encoding = _detect_encoding(source.name, chunk) if encoding in (None, "ascii") else encoding
            if encoding not in ("ascii", "utf-8", "utf-8-sig"):
                b"a".decode(encoding, "ignore")  # Raises LookupError for a non-text codec.
                decoder = decoder or codecs.getincrementaldecoder(encoding)()
                chunk = decoder.decode(chunk).encode()
            source.is_utf8_without_bom = decoder is None and not source.prefix.startswith(codecs.BOM_UTF8)
            yield chunk if index else chunk.removeprefix(codecs.BOM_UTF8)
        if decoder:
            decoder.decode(b"", final=True)
    except (UnicodeError, LookupError) as error:
        raise ValueError(Message(t"Cannot read {source.name} as {encoding} ({error}). {_ENCODING_ADVICE}")) from None


@contextmanager
def report_invalid_utf8(source: str) -> Iterator[None]:
    """Convert a UnicodeError in the block to a ValueError that names the file `source`."""
    try:
        yield
    except UnicodeError as error:
        raise ValueError(Message(t"{source} is not UTF-8 throughout ({error}). {_ENCODING_ADVICE}")) from None


def _detect_encoding(source: str, content: bytes) -> str:
    """Detect the encoding from the lines around the first non-ASCII block of `content`. That is all of most files."""
    offsets = range(0, len(content), DETECTION_BYTES)
    offset = next((offset for offset in offsets if not content[offset : offset + DETECTION_BYTES].isascii()), 0)
    start = max(content.rfind(b"\n", 0, offset) + 1, offset - DETECTION_BYTES)
    sample = content[start : content.find(b"\n", offset + 2 * DETECTION_BYTES) + 1 or None]
    import chardet

    detection = chardet.detect(
        sample, max_bytes=len(sample) + 1, include_encodings=ENCODINGS, no_match_encoding=None, compat_names=False
    )
    if (encoding := detection["encoding"]) is None:
        problem = f"{source} is not text in a usual encoding, nor a workbook, Parquet or npy file."
        raise ValueError(Message(t"{problem} If it is text, name its encoding with {_ENCODING_OPTION}."))
    if not encoding.lower().startswith(("utf", "ascii")):
        cells = re.split(r'[,;|"\t\r\n]', sample.decode(encoding, "replace"))
        example = truncate_text(next((cell for cell in cells if not cell.isascii()), "").strip())
        advice = t"If that is wrong, name the encoding with {_ENCODING_OPTION}."
        log_warning(t"read {source} as {encoding}, which gives {example!r}. {advice}")
    return encoding
