"""Output that several commands share: score formats, threshold tables, and result files that never replace an input."""

from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
import polars as pl

from nearkin._formatting import make_number_formatter
from nearkin._logging import format_count, truncate_text
from nearkin.cli.terminal import print_data, print_stderr, print_stdout
from nearkin.inspection.validation_summary import BinaryRanking
from nearkin.io.excel import SheetHints
from nearkin.io.write import DEFAULT_DIALECT, Dialect, iter_csv_chunks, write_table
from nearkin.metrics.thresholds import describe_threshold, override_threshold
from nearkin.model.ensemble import Model
from nearkin.model.metadata import RowMetadata
from nearkin.model.output_guard import FileKind, check_outputs, is_html
from nearkin.model.serialization.read import read_model
from nearkin.preprocessing.dataset import Dataset
from nearkin.preprocessing.target import Target, uses_ranking_metric

ID_COLUMNS = "id", "conflicts_with_id", "copy_of_id", "near_duplicate_of_id"


class ThresholdOverride(NamedTuple):
    """The values of --positive and --threshold for a model that is already fitted."""

    positive: str | None
    threshold: float | None

    def apply_to(self, model: Model) -> Model:
        return replace(model, target=override_threshold(model.target, self.positive, self.threshold))


def make_score_formatter(target: Target, error: float) -> Callable[[float], str]:
    """Return the formatter for all of a command's scores other than percentages.

    For regression, the precision depends on `error` or, if that is 0, on the standard deviation of `target`.
    """
    if target.classes is not None:
        return "{:.4f}".format
    return make_number_formatter([error or np.std(target.values)], averaged=True, thousands_separator=",")


def print_thresholds(ranking: BinaryRanking | None) -> None:
    """Print precision and recall at each threshold of `ranking`, if its target uses a ranking metric."""
    if ranking is None or not uses_ranking_metric(ranking.training_target):
        return
    model_threshold, label = ranking.training_target.threshold, truncate_text(str(ranking.positive_label))
    format_line = "{:>11} {:>13} {:>10} {:>7}{}".format
    print_stdout()
    print_stdout(
        f"Of the {format_count(len(ranking.probabilities), 'row')} tested, {ranking.prevalence:.2%} are {label}. "
        f"Flagging rows by their probability of {label}:"
    )
    print_stdout(format_line("threshold", "rows flagged", "precision", "recall", ""))
    for threshold, *rates in ranking.operating_points:
        percentages = ("" if rate is None else f"{rate:.2%}" for rate in rates)
        print_stdout(format_line(f"{threshold:.4g}", *percentages, "  <- this model" * (threshold == model_threshold)))
    print_stdout(
        f"Precision is the share of flagged rows that are {label}. "
        f"Recall is the share of {label} rows that are flagged."
    )
    rule = (
        "The prediction is the likelier class."
        if model_threshold is None
        else describe_threshold(ranking.training_target)
    )
    print_stdout(f"{rule} --threshold, in fit or predict, changes that.")


def serialize_thresholds(ranking: BinaryRanking | None) -> dict[str, object] | None:
    """Return the JSON form of the table that `print_thresholds` prints."""
    if ranking is None:
        return None
    return {
        "positive": ranking.positive_label,
        "threshold": ranking.training_target.threshold,
        "by_threshold": [
            {
                "threshold": point.threshold,
                "flagged": point.flagged_fraction,
                "precision": point.precision,
                "recall": point.recall,
            }
            for point in ranking.operating_points
        ],
    }


def check_report_suffix(path: Path) -> None:
    if not is_html(path):
        raise ValueError(f"Cannot write the report to {path}: its name must end in .html.")


def check_table_output(output_path: Path | None, *input_paths: Path | None) -> None:
    """Raise if a table cannot safely be written to `output_path`, for example because it is in `input_paths`."""
    if output_path is not None:
        check_outputs([(output_path, FileKind.TABLE)], input_paths)


def open_model(
    model_path: Path, output_path: Path | None, data_path: Path | None = None, is_html_output: bool = False
) -> Model:
    """Read the model at `model_path`, and check that `output_path` is safe to write."""
    model = read_model(model_path)
    if output_path is not None:
        file_kind = FileKind.PAGE if is_html_output else FileKind.TABLE
        check_outputs([(output_path, file_kind)], [model_path, data_path], model)
    return model


def write_output(
    frames: Iterable[pl.DataFrame],
    output_path: Path | None,
    row_noun: str,
    label_columns: Collection[str] = (),
    hints: SheetHints | None = None,
    dialect: Dialect = DEFAULT_DIALECT,
) -> None:
    """Write `frames` to `output_path` and report the number of `row_noun`s, or print CSV if the path is None."""
    row_counts: list[int] = []

    def iter_and_count_frames() -> Iterator[pl.DataFrame]:
        for frame in frames:
            row_counts.append(len(frame))
            yield frame

    if output_path is None:
        for text in iter_csv_chunks(frames, dialect):
            print_data(text)
    else:
        write_table(iter_and_count_frames(), output_path, label_columns, hints, dialect)
        print_stderr(f"Wrote {format_count(sum(row_counts), row_noun)} to {output_path}")


def save_report(model: Model, path: Path, axis_columns: list[str] | None = None, query: Dataset | None = None) -> None:
    from nearkin.report import write_report  # Plotly is slow to import.

    write_report(model, path, axis_columns, query)
    print_stderr(f"Wrote the report, which shows some training rows, to {path}")


def get_label_columns(dataset: Dataset) -> list[str]:
    """Return the names of the columns of `dataset` that are written as text even if all their values are digits."""
    return [column.name for column in dataset.schema if column.categories or column.is_nominal]


def format_row_references(frame: pl.DataFrame, metadata: RowMetadata, *index_columns: str) -> pl.DataFrame:
    """Make `index_columns` 1-based, and cast the IDs to strings so that an ID of digits is not written as a number."""
    id_columns = [frame[name].cast(pl.String) for name in ID_COLUMNS if metadata.ids is not None and name in frame]
    return frame.with_columns(pl.col(*index_columns) + 1, *id_columns)
