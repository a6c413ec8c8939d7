"""User-facing diagnostics: structured messages, warnings on the logger "nearkin", column errors and a progress bar.

A message that refers to an option is a `Message`, as in `ValueError(Message(t"Give {Option('skip', 0)}."))`. Its string
value spells the option as a keyword argument, `skip=0`. The CLI renders the same parts in its own syntax.
"""

import logging
import re
import sys
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from string.templatelib import Interpolation, Template, convert
from typing import Any, Self

MAX_LISTED_ITEMS = 8  # The maximum number of items that `format_list` prints. The rest are only counted.

# A task that finishes sooner shows no progress bar.
DISPLAY_DELAY_SECONDS = 1.0

# Control characters, and the Unicode characters that reorder text.
_UNPRINTABLE = re.compile("[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069]")


@dataclass(frozen=True)
class Option:
    """A reference to the keyword argument `name`, optionally with a `value` or a tuple of alternative values."""

    name: str
    value: str | int | tuple[str, ...] | None = None

    def format_value(self, format_alternative: Callable[[str | int], str] = str) -> str:
        """Return `value` as text, such as "a, b or c". `format_alternative` formats each alternative."""
        if self.value is None:
            return ""
        *others, last = map(format_alternative, self.value if isinstance(self.value, tuple) else [self.value])
        return f"{', '.join(others)} or {last}" if others else last

    def __str__(self) -> str:
        return f"{self.name}=" + self.format_value(lambda value: f'"{value}"' if type(value) is str else str(value))


class Message(str):
    """Text that keeps its `Option` references as data, including through pickling.

    The parts are templates, strings, options and other messages. An exception stands for its message.
    An f-string or a string method returns a plain string, so embed a message in another with a t-string.
    """

    parts: tuple[str | Option, ...]

    def __new__(cls, *parts: object) -> Self:
        flattened = tuple(_flatten_parts(parts))
        message = super().__new__(cls, "".join(map(str, flattened)))
        message.parts = flattened
        return message

    def render(self, format_option: Callable[[Option], str]) -> str:
        """Return the text with each option formatted by `format_option`."""
        return "".join(format_option(part) if isinstance(part, Option) else part for part in self.parts)


def _flatten_parts(parts: Iterable[object]) -> Iterator[str | Option]:
    for part in parts:
        match part:
            case Option():
                yield part
            case Message():
                yield from part.parts
            case Template():
                yield from _flatten_parts(part)
            case Interpolation(value, _, conversion, format_spec):
                is_formatted = conversion or format_spec
                yield from _flatten_parts([format(convert(value, conversion), format_spec) if is_formatted else value])
            case ColumnErrors():
                yield from _flatten_parts([item for line in part.format_lines() for item in ("\n", line)][1:])
            case Exception(args=[Message() as message]) | logging.LogRecord(msg=Message() as message):
                yield from message.parts
            case logging.LogRecord():
                yield part.getMessage()
            case _:
                yield str(part)


class ColumnErrors(ValueError):
    """The errors of a table's columns, one message per column in `args`, so that one run reports them all."""

    MAX_LINES = 20

    def __str__(self) -> str:
        return "\n".join(self.format_lines())

    def format_lines(self) -> list[str]:
        """Return the first `MAX_LINES` messages, followed by the count of any others."""
        omitted_count = len(self.args) - self.MAX_LINES
        summary = [f"{format_count(omitted_count, 'more column')} cannot be read."] if omitted_count > 0 else []
        return [*self.args[: self.MAX_LINES], *summary]

    @contextmanager
    def collect_errors(self) -> Iterator[None]:
        """Catch a ValueError in the block, and append its message to `args`."""
        try:
            yield
        except ValueError as error:
            self.args += error.args if isinstance(error, ColumnErrors) else (Message(error),)

    def raise_if_any(self) -> None:
        """Raise this exception if it has collected any error."""
        if self.args:
            raise self


def log_warning(text: str | Template) -> None:
    """Log `text` as a warning with the prefix "Note:". The record's `msg` is a `Message`."""
    parts = (escape_control_characters(part) if isinstance(part, str) else part for part in Message(text).parts)
    logging.getLogger("nearkin").warning(Message("Note: ", *parts))


def is_warning_enabled() -> bool:
    """Return whether warnings are enabled, so that a caller can skip the work of computing one."""
    return logging.getLogger("nearkin").isEnabledFor(logging.WARNING)


def escape_control_characters(text: str) -> str:
    """Return `text` with its terminal control characters escaped."""
    return _UNPRINTABLE.sub(escape_match, text)


def escape_match(match: re.Match[str]) -> str:
    """Return the characters of `match` as Python escape sequences."""
    return ascii(match[0])[1:-1]


def format_list(items: Iterable[object]) -> str:
    """Join the first `MAX_LISTED_ITEMS` of `items` with commas, and append the count of the rest."""
    values = list(items)
    suffix = f" and {len(values) - MAX_LISTED_ITEMS:,} more" if len(values) > MAX_LISTED_ITEMS else ""
    return (
        ", ".join(escape_control_characters(truncate_text(str(value))) for value in values[:MAX_LISTED_ITEMS]) + suffix
    )


def truncate_text(text: str) -> str:
    """Truncate `text` to 70 characters."""
    return text if len(text) <= 70 else text[:67] + "..."


def format_significant(value: float, digits: int = 4) -> str:
    """Format `value` with `digits` significant digits, but as 174,712 instead of 1.747e+05."""
    text = f"{value:.{digits}g}"
    return f"{value:,.0f}" if "e+" in text and abs(value) < 1e15 else text


def format_count(count: int, noun: str) -> str:
    """Format `count` and `noun`, as in "1 row" or "1,200 rows"."""
    return f"{count:,} {noun}" + ("" if count == 1 else "s")


class Progress:
    """A progress bar on stderr. It appears after `DISPLAY_DELAY_SECONDS`, and only if stderr is a terminal."""

    def __init__(self, label: str, enabled: bool = True) -> None:
        self.label, self.is_enabled = label, enabled and sys.stderr is not None and sys.stderr.isatty()
        self.display_time, self.lock = time.monotonic() + DISPLAY_DELAY_SECONDS, threading.Lock()
        self.bar: Any = None

    def __enter__(self) -> Progress:
        return self

    def update(self, fraction: float | None, detail: str = "") -> None:
        """Set the completed `fraction`, or None if it is unknown, and the `detail` after the label. Thread-safe."""
        with self.lock:
            if self.bar is None and self.is_enabled and fraction != 1 and time.monotonic() > self.display_time:
                from rich import console, progress

                columns = "{task.description}", progress.BarColumn(), progress.TaskProgressColumn()
                self.bar = progress.Progress(
                    *columns, console=console.Console(stderr=True), transient=True, redirect_stdout=False
                )
                self.task = self.bar.add_task(self.label, total=None if fraction is None else 1)
                self.bar.start()
            if self.bar is not None:
                self.bar.update(self.task, completed=fraction or 0, description=f"{self.label} {detail}".strip())

    def __exit__(self, *exception_info: object) -> None:
        if self.bar is not None:
            self.bar.stop()
