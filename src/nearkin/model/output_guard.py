"""The check that every output path passes before the work starts, so that writing it destroys no data."""

import logging
import os
import threading
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing, contextmanager
from enum import Enum
from pathlib import Path

from nearkin._atomic_file import check_writable
from nearkin.io.read import FileOptions, FileTable, iter_table_chunks
from nearkin.io.source import STDIN
from nearkin.io.write import check_output_path
from nearkin.model.ensemble import Model
from nearkin.model.serialization.read import is_model_file
from nearkin.preprocessing.column_names import deduplicate_names, match_names

# Every table that is computed from a model has one of these: from predict or explain, from audit, or from neighbors.
RESULT_COLUMNS = "prediction", "suspicion", "differs_in", "neighbor"

# Bytes of an existing file that are parsed to find its header.
HEADER_BYTES = 1 << 16


class FileKind(Enum):
    MODEL = "a model"
    PAGE = "an HTML page"
    TABLE = "a table"


def check_outputs(
    outputs: Iterable[tuple[Path, FileKind]], inputs: Iterable[Path | None] = (), model: Model | None = None
) -> None:
    """Raise ValueError if an output cannot be written, or would replace a file that must be kept.

    Parameters
    ----------
    outputs : iterable of (pathlib.Path, FileKind)
        Each path to write, and the kind of its content. It may replace only an empty file or one of the same kind.
    inputs : iterable of pathlib.Path or None
        The files that are read, which no output may replace. None is ignored.
    model : Model, optional
        The model in use. No output may replace its training file.
    """
    input_ids = {_get_file_id(Path("/dev/stdin") if path == STDIN else path) for path in inputs if path is not None}
    output_ids = set()
    for path, kind in outputs:
        if (file_id := _get_file_id(path)) in input_ids:
            raise ValueError(f"{path} is an input and would be lost. Choose another output path.")
        if file_id in output_ids:
            raise ValueError(f"Two outputs would be written to the same file, {path}. Give each its own path.")
        output_ids.add(file_id)
        (check_output_path if kind is FileKind.TABLE else check_writable)(path)
        if not os.access(directory := path.resolve().parent, os.W_OK | os.X_OK):
            raise ValueError(f"Cannot write {path}: the directory {directory} is not writable.")
        if path.exists() and path.stat().st_size:
            advice = "Choose another output path, or delete the file first."
            if _detect_kind(path) is not kind:
                raise ValueError(f"{path} is not {kind.value} and would be lost. {advice}")
            if model is not None and kind is FileKind.TABLE and _may_be_training_file(path, model):
                raise ValueError(f"{path} has the name or the columns of the training file and would be lost. {advice}")


def is_html(path: Path | None) -> bool:
    return path is not None and path.suffix.lower() in (".html", ".htm")


def _get_file_id(path: Path) -> tuple[int, int] | Path:
    """Return a key that is equal for all paths to one file, through symbolic and hard links."""
    try:
        status = path.stat()
    except OSError:
        return path.resolve()
    return (status.st_dev, status.st_ino) if status.st_ino else path.resolve()


def _detect_kind(path: Path) -> FileKind:
    """Classify an existing file by its content, or else by its suffix, so that a damaged model is still a model."""
    path = path.resolve()
    if is_model_file(path) or path.suffix.lower() == ".nearkin":
        return FileKind.MODEL
    with path.open("rb") as file:
        has_doctype = file.read(64).lstrip().lower().startswith(b"<!doctype html")
    return FileKind.PAGE if has_doctype or is_html(path) else FileKind.TABLE


def _may_be_training_file(path: Path, model: Model) -> bool:
    """Return whether an existing table has the training file's name or columns, and is not an earlier output.

    The name alone is insufficient: a file can be renamed, and a model that was fitted in Python records none.
    """
    dataset = model.dataset
    has_name = model.row_metadata.file_name in (path.name, path.resolve().name)
    if (table := _read_first_chunk(path, [*dataset.names, *RESULT_COLUMNS])) is None:
        return has_name
    # `predict` prefixes its columns with "new " if the input has their names.
    if result_names := {name for name in table.names if name.replace("new ", "") in RESULT_COLUMNS}:
        return has_name and result_names <= {*dataset.input_names, model.target.name}
    if table.has_names and dataset.has_names:
        return has_name or None not in match_names(dataset.names, table.names)
    return has_name or len(table.names) == len(dataset.input_names) + 1


def _read_first_chunk(path: Path, expected_names: Sequence[str]) -> FileTable | None:
    """Return the start of a table, or None if it is unreadable. A row with any of `expected_names` is the header."""

    def is_header(cells: list[str]) -> bool | None:
        return any(index is not None for index in match_names(expected_names, deduplicate_names(cells))) or None

    if path.suffix.lower() == ".json":  # JSON is not an input format, and would be parsed as CSV.
        return None
    try:
        with _suppress_logging(), closing(iter_table_chunks(path, FileOptions(), HEADER_BYTES, is_header)) as chunks:
            return next(chunks)
    except ValueError:
        return None


@contextmanager
def _suppress_logging() -> Iterator[None]:
    """Discard the records that the current thread logs."""
    logger, thread_id = logging.getLogger("nearkin"), threading.get_ident()

    def is_from_other_thread(record: logging.LogRecord) -> bool:
        return record.thread != thread_id

    logger.addFilter(is_from_other_thread)
    try:
        yield
    finally:
        logger.removeFilter(is_from_other_thread)
