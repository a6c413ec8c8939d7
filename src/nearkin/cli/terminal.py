"""Printing, with control characters escaped. Results go to stdout and diagnostics to stderr.

`--help` imports this module, so it must not import NumPy or Polars.
"""

import re
import shutil
import sys
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, TextIO

from nearkin._logging import Option, escape_control_characters, escape_match, format_list, log_warning

if TYPE_CHECKING:
    from rich.console import RenderableType

    from nearkin.preprocessing.dataset import Dataset

NON_TTY_WIDTH = 160

# Control characters other than the tabs and line endings that CSV needs.
_CONTROL_PATTERN = re.compile("[\x00-\x08\x0b\x0c\x0e-\x1f\x7f-\x9f]|\r(?!\n)")

# UTF-8 text with only these bytes cannot match `_CONTROL_PATTERN`. Testing for them is faster than the search.
_SAFE_BYTES = bytes({*b"\t\n", *range(0x20, 0x100)} - {0x7F, 0xC2})


def print_stdout(line: str = "") -> None:
    _write_text(escape_control_characters(line) + "\n", sys.stdout)


def print_stderr(line: str) -> None:
    _write_text(escape_control_characters(line) + "\n", sys.stderr)


def format_flag(option: Option) -> str:
    """Return the command-line spelling of the library's `option`."""
    name = option.name.replace("_", "-")
    if option.value is None or isinstance(option.value, bool):
        return f"--no-{name}" if option.value is False else f"--{name}"
    separator = "=" if name == "missing" else " "  # Its value is often a negative number.
    return f"--{name}{separator}{option.format_value()}"


def print_data(text: str) -> None:
    """Print machine-readable `text` as UTF-8. Control characters are escaped even in a pipe, which may feed `head`."""
    if sys.stdout.isatty():
        for line in text.removesuffix("\n").split("\n"):
            print_stdout(line)
        return
    content = text.encode()
    if content.translate(None, _SAFE_BYTES) and _CONTROL_PATTERN.search(text):
        log_warning("escaped the control characters in the results, as in \\x1b (-o keeps them).")
        content = _CONTROL_PATTERN.sub(escape_match, text).encode()
    sys.stdout.buffer.write(content)
    sys.stdout.flush()


def get_output_width() -> int:
    return shutil.get_terminal_size().columns if sys.stdout.isatty() else NON_TTY_WIDTH


def print_renderables(renderables: Iterable[RenderableType]) -> None:
    """Print Rich `renderables` to stdout, without trailing whitespace."""
    from rich.console import Console

    console = Console(highlight=False, width=get_output_width())
    with console.capture() as capture:
        for renderable in renderables:
            console.print(renderable)
    _write_text("".join(line.rstrip() + "\n" for line in capture.get().splitlines()), sys.stdout)


def print_schema(dataset: Dataset, print_line: Callable[[str], None]) -> None:
    """Print the columns of `dataset` by type, and then the dropped columns with their reasons."""
    from nearkin.preprocessing.column_types import COLUMN_TYPES
    from nearkin.preprocessing.schema_inference import NAMES_OR_CODES_REASON

    for column_type in COLUMN_TYPES:
        if columns := [column for column in dataset.schema if type(column) is column_type]:
            names = (
                f"{column.name} ({len(column.categories):,})" if column.categories else column.name
                for column in columns
            )
            print_line(f"{column_type.heading + ':':<12}{format_list(names)}")
    if dataset.dropped_columns:
        flags = "--use or --text" if NAMES_OR_CODES_REASON in dataset.dropped_columns.values() else "--use"
        reasons = format_list(f"{name} ({reason})" for name, reason in dataset.dropped_columns.items())
        print_line(f"Left out:   {reasons} ({flags} keeps one)")


def _write_text(text: str, stream: TextIO) -> None:
    encoding = stream.encoding or "utf-8"
    stream.write(text.encode(encoding, "backslashreplace").decode(encoding))
    stream.flush()
