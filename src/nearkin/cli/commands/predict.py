"""`nearkin predict`: output each input row with its prediction appended, locally or on a Dask cluster."""

import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from nearkin._logging import Progress, format_count
from nearkin.cli.output import ThresholdOverride, open_model, write_output
from nearkin.cli.terminal import print_stderr, print_stdout
from nearkin.inspection.column_profile import get_target_formatter
from nearkin.inspection.novelty import iter_with_far_query_warning
from nearkin.io.excel import SheetHints
from nearkin.io.queries import iter_queries
from nearkin.io.read import FileOptions
from nearkin.io.write import iter_prediction_batches
from nearkin.model.cross_validation import PredictionOptions, predict_output_columns
from nearkin.model.serialization.read import read_model
from nearkin.preprocessing.queries import QueryReader

# A longer timeout tolerates a slower scheduler, but delays the error for a wrong address.
CONNECT_TIMEOUT_SECONDS = 10


def run_predict(
    model_path: Path,
    data_path: Path | None,
    row: str | None,
    output_path: Path | None,
    prediction_options: PredictionOptions,
    file_options: FileOptions,
    threshold_override: ThresholdOverride,
) -> None:
    """Predict the queries in `data_path` or `row`, and write the results to `output_path` or stdout."""
    model = threshold_override.apply_to(open_model(model_path, output_path, data_path))
    reader = QueryReader(model.dataset)
    chunks = iter_queries(
        model.dataset, model.target.column_index, data_path, row, file_options, reader, row_source="--row"
    )
    checked_chunks = iter_with_far_query_warning(model, chunks)
    prediction_options = prediction_options.validate(model)
    if data_path is None and output_path is None:
        for _, query in checked_chunks:
            result = {
                name: values[0] for name, values in predict_output_columns(model, query, prediction_options).items()
            }
            _print_single_prediction(result, prediction_options.level, get_target_formatter(model))
        return
    label_columns, hints = set[str](), SheetHints(formats=reader.formats, date_order=file_options.cells.date_order)
    with Progress("Predicted", enabled=output_path is not None or not sys.stdout.isatty()) as progress:
        frames = iter_prediction_batches(
            checked_chunks,
            lambda queries: predict_output_columns(model, queries, prediction_options),
            model.target.output_count,
            label_columns,
            hints,
            lambda fraction, row_count: progress.update(fraction, format_count(row_count, "row")),
        )
        write_output(frames, output_path, "prediction", label_columns, hints)


def run_predict_on_cluster(
    model_path: Path,
    pattern: Path | None,
    output_directory: Path | None,
    scheduler: str,
    prediction_options: PredictionOptions,
    file_options: FileOptions,
    threshold_override: ThresholdOverride,
) -> None:
    """Predict the files that match the glob `pattern` on the Dask cluster at the address `scheduler`."""
    if pattern is None or output_directory is None:
        raise ValueError("--scheduler requires a quoted glob pattern as DATA, and an output directory as -o.")
    model = threshold_override.apply_to(read_model(model_path))
    from nearkin.dask import predict_files  # isort: skip  # First, because its ImportError names the extra to install.
    from distributed import Client, KilledWorker

    with Client(scheduler, timeout=CONNECT_TIMEOUT_SECONDS) as client:
        if not client.nthreads():
            print_stderr(f"Waiting for a worker to join {scheduler}")
        proba, level = prediction_options.proba, prediction_options.level
        try:
            row_counts = predict_files(
                model, str(pattern), output_directory, proba=proba, level=level, options=file_options
            )
        except KilledWorker:
            raise ValueError("Workers crashed repeatedly on one file. Give them more memory, or split it.") from None
    print_stderr(
        f"Wrote {format_count(sum(row_counts.values()), 'prediction')} to {format_count(len(row_counts), 'file')} "
        f"in {output_directory}"
    )


def _print_single_prediction(result: dict[str, Any], level: float | None, formatter: Callable[[Any], str]) -> None:
    """Print the prediction in `result`, its label set or interval at `level`, and any class probabilities."""
    print_stdout(formatter(result.pop("prediction")))
    if level is not None and "set" in result:
        print_stdout(f"{100 * level:g}% set: {result.pop('set')}")
    elif level is not None:
        print_stdout(f"{100 * level:g}% interval: {formatter(result.pop('lower'))} to {formatter(result.pop('upper'))}")
    for name, probability in result.items():
        print_stdout(f"{probability:7.1%}  {name.removeprefix('probability ')}")
