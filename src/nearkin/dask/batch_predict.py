"""Apply a single-machine model to many partitions or files. The model is sent to the workers without its indexes."""

import glob
import logging
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from logging.handlers import BufferingHandler
from os import PathLike
from pathlib import Path
from typing import Any

import dask
import dask.array as da
import dask.dataframe as dd
import numpy as np
import pandas as pd
from dask.dataframe.utils import make_meta
from dask.delayed import Delayed, delayed

from nearkin._logging import Message, log_warning
from nearkin.dask.partitions import call_without_graph_warning, concatenate_blocks, to_blocks, to_task
from nearkin.inspection.novelty import iter_with_far_query_warning
from nearkin.io.excel import SheetHints
from nearkin.io.queries import iter_queries
from nearkin.io.read import FileOptions, NoRowsError
from nearkin.io.write import iter_prediction_batches, write_table
from nearkin.model.cross_validation import PredictionOptions, predict_output_columns
from nearkin.model.ensemble import Model, get_fitted_model
from nearkin.model.output_guard import FileKind, check_outputs
from nearkin.preprocessing.dataframes import read_query_dataset
from nearkin.preprocessing.queries import QueryReader


def predict(model: Any, X: da.Array | dd.DataFrame) -> da.Array | dd.Series:
    """Predict each partition of `X` with a model that fits in the memory of one machine.

    Parameters
    ----------
    model : nearkin.AutoKNNClassifier or nearkin.AutoKNNRegressor
        A fitted local estimator. Each worker fetches it once.
    X : Dask array or data frame
        The queries.

    Returns
    -------
    Dask array or series
        The lazy predictions, with the partitions of `X`. A frame gets a series with its index.

    Examples
    --------
    >>> import dask.array as da
    >>> import nearkin.dask
    >>> model = nearkin.AutoKNNRegressor(plain=True, k=1).fit([[0], [1], [5], [6]], [10, 10, 50, 50])
    >>> nearkin.dask.predict(model, da.from_array([[0], [7]], chunks=1)).compute().tolist()
    [10.0, 50.0]
    """
    if not isinstance(X, da.Array | dd.DataFrame):
        raise ValueError("X must be a Dask array or data frame. For rows in memory, call model.predict(X).")
    target, model_task = get_fitted_model(model).target, _persist_model(model)
    dtype = target.decode_labels(target.values[:0]).dtype
    blocks = [delayed(_predict_block)(model_task, block, dtype) for block in to_blocks(X)]
    if isinstance(X, da.Array):
        return concatenate_blocks(blocks, X.chunks[0], (), dtype)
    meta = pd.Series([], make_meta(X).index, dtype, "prediction")
    return dd.from_delayed(blocks, meta, X.divisions if len(blocks) == X.npartitions else None, verify_meta=False)


def predict_files(
    model: Any,
    files: str | PathLike[str] | Sequence[str | PathLike[str]],
    folder: str | PathLike[str],
    *,
    proba: bool = False,
    level: float | None = None,
    options: FileOptions | None = None,
) -> dict[Path, int]:
    """Run `nearkin predict` on each of `files`, with one task per file.

    The workers must be able to access `files` and `folder` at the same paths as this process.

    Parameters
    ----------
    model : nearkin.AutoKNNClassifier or nearkin.AutoKNNRegressor
        A fitted local estimator. Each worker fetches it once.
    files : str, path-like or sequence of those
        A pattern such as "part-*.csv", or a list of files.
    folder : str or path-like
        The output directory. Each result has the name of its input, plus ".csv" if that format is read-only.
        If a result would replace an input or the training file, ValueError is raised and nothing is written.
    proba : bool, default=False
        Whether to add the probability of each class.
    level : float, optional
        If given, add the interval or the set of classes that contains the true target in this fraction of rows.
    options : FileOptions, optional
        How to read the files, as with the options of the command. By default everything is inferred.

    Returns
    -------
    dict
        The row count of each result, by its path. A file with no rows is skipped.
    """
    prediction_options = PredictionOptions(proba, level).validate(get_fitted_model(model))
    files = str(files) if isinstance(files, PathLike) else files
    paths = [Path(name).absolute() for name in (sorted(glob.glob(files)) if isinstance(files, str) else files)]  # noqa: PTH207
    if not paths:
        raise ValueError(f"No file matches {files}.")
    output_paths = [Path(folder).absolute() / _get_output_name(path) for path in paths]
    Path(folder).mkdir(parents=True, exist_ok=True)
    check_outputs([(path, FileKind.TABLE) for path in output_paths], paths, get_fitted_model(model))
    model_task, option_tasks = _persist_model(model), (to_task(prediction_options), to_task(options or FileOptions()))
    pairs = zip(paths, output_paths, strict=True)
    results = dask.compute(*(delayed(_predict_file)(model_task, *pair, *option_tasks) for pair in pairs))
    for message in dict.fromkeys(message for _, messages in results for message in messages):
        logging.getLogger("nearkin").warning(message)
    return {path: row_count for path, (row_count, _) in zip(output_paths, results, strict=True) if row_count}


def _get_output_name(input_path: Path) -> str:
    name = Path(input_path.name.removesuffix(".gz"))
    return str(name) if name.suffix.lower() in (".parquet", ".csv", ".tsv", ".xlsx") else f"{name}.csv"


def _persist_model(estimator: Any) -> Delayed:
    """Persist the model of `estimator` on the cluster. Each worker fetches it once, and indexes it on first use."""
    model = get_fitted_model(estimator).map_members(lambda member: replace(member, n_jobs=1, precomputed_points=None))
    return call_without_graph_warning(dask.persist, delayed(lambda value: value)(to_task(model)))[0]


def _predict_block(model: Model, X: Any, dtype: Any) -> Any:
    y_pred = (
        model.predict_outputs(read_query_dataset(X, model.dataset), model.target.decode_predictions)
        if len(X)
        else np.empty(0, dtype)
    )
    return pd.Series(y_pred, X.index, dtype, "prediction") if isinstance(X, pd.DataFrame) else y_pred


def _predict_file(
    model: Model, input_path: Path, output_path: Path, prediction_options: PredictionOptions, file_options: FileOptions
) -> tuple[int, list[str]]:
    """Write the predictions for `input_path` to `output_path`. Return the row count and the logged warnings."""
    row_counts, labels, reader = [0], set[str](), QueryReader(model.dataset)
    hints = SheetHints(formats=reader.formats, date_order=file_options.cells.date_order)
    with _capture_thread_logs() as records:
        queries = iter_queries(model.dataset, model.target.column_index, input_path, None, file_options, reader)
        results = iter_prediction_batches(
            iter_with_far_query_warning(model, queries),
            partial(predict_output_columns, model, options=prediction_options),
            model.target.output_count,
            labels,
            hints,
            lambda _, row_count: row_counts.append(row_count),
        )
        try:
            write_table(results, output_path, labels, hints)
        except NoRowsError:  # Filtering a partitioned table often leaves empty files.
            log_warning(f"skipped {input_path}, which has no rows.")
        return row_counts[-1], [Message(record) for record in records]


@contextmanager
def _capture_thread_logs() -> Iterator[list[logging.LogRecord]]:
    """Yield a list that collects the records that the current thread logs to the "nearkin" logger."""
    handler, logger, thread_id = BufferingHandler(1000), logging.getLogger("nearkin"), threading.get_ident()
    handler.addFilter(lambda record: record.thread == thread_id)
    logger.addHandler(handler)
    try:
        yield handler.buffer
    finally:
        logger.removeHandler(handler)
