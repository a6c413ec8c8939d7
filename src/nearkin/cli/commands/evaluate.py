"""`nearkin evaluate`: score a model on labelled rows, and warn if they overlap its training rows."""

import json
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl

from nearkin._logging import Progress, format_count, format_list, log_warning
from nearkin.cli.output import make_score_formatter, print_thresholds, serialize_thresholds
from nearkin.cli.terminal import print_stdout
from nearkin.inspection.validation_summary import build_ranking, count_later_queries, summarize_forward_validation
from nearkin.io.queries import iter_queries
from nearkin.io.read import FileOptions, FileTable
from nearkin.metrics.evaluation import (
    Evaluation,
    estimate_to_json,
    format_estimate,
    format_score_value,
    positive_class_to_json,
    summarize_errors,
)
from nearkin.metrics.scorers import count_class_outcomes, get_ranking_scorers, get_scorers
from nearkin.model.duplicate_leakage import hash_column, replace_nan_with_sentinel
from nearkin.model.ensemble import Model
from nearkin.model.serialization.read import read_model
from nearkin.preprocessing.column_names import match_names
from nearkin.preprocessing.column_types import CategoryColumn, NumberColumn
from nearkin.preprocessing.dataset import Dataset
from nearkin.preprocessing.parsing.numbers import FLOAT64_INTEGER_LIMIT
from nearkin.preprocessing.queries import QueryReader
from nearkin.preprocessing.target import uses_ranking_metric

# Standard deviations by which the match rate must exceed chance. Fewer would flag new rows of discrete columns.
MIN_Z_SCORE = 3


def run_evaluate(model_path: Path, data_path: Path, as_json: bool, file_options: FileOptions) -> None:
    """Print the scores of the model at `model_path` on the rows of `data_path`."""
    model = read_model(model_path)
    evaluation, later_count, row_hashes = _evaluate_file(model, data_path, file_options)
    overlap_count = _report_training_overlap(model, row_hashes)
    y_true, row_count = evaluation.y_true, len(evaluation.outputs)
    estimates = {scorer: evaluation.estimate_score(scorer) for scorer in get_scorers(model.target)}
    details: dict[str, Any] = (
        _summarize_residuals(evaluation) if y_true.classes is None else {"classes": [*_iter_class_scores(evaluation)]}
    )
    ranking = build_ranking(model.target, y_true, evaluation.outputs)
    if as_json:
        scores = {
            "error" if scorer.name == "accuracy" else scorer.name: {
                **estimate_to_json(estimate),
                **positive_class_to_json(scorer),
            }
            for scorer, estimate in estimates.items()
        }
        counts = {"rows": row_count, "later_rows": later_count, "rows_in_training": overlap_count}
        summary = {"task": y_true.task, **counts, "error": next(iter(estimates.values())).value, "scores": scores}
        print(json.dumps(summary | details | {"thresholds": serialize_thresholds(ranking)}, indent=2))
        return
    print_stdout(f"On {format_count(row_count, 'row')}, each figure with its standard error:")
    title_width = max(18, *(len(scorer.full_title) + 1 for scorer in estimates))
    formatter = make_score_formatter(y_true, np.abs(y_true.values - evaluation.outputs[:, 0]).mean())
    ranking_scorer_names = (
        [scorer.name for scorer in get_ranking_scorers(model.target)] if uses_ranking_metric(model.target) else []
    )
    for scorer, estimate in sorted(estimates.items(), key=lambda item: item[0].name not in ranking_scorer_names):
        print_stdout(f"  {scorer.full_title:<{title_width}} {format_estimate(scorer, estimate, formatter)}")
    if later_count and (temporal := summarize_forward_validation(model)):
        scorer, rows_text = get_scorers(model.target)[0], format_count(later_count, "row")
        expected = f"{scorer.title} {format_score_value(scorer, temporal.calibration_set.error.value, formatter)}"
        print_stdout(f"For the {rows_text} after {temporal.last_date}, validation forward in time expected {expected}.")
    print_stdout()
    if y_true.classes is None:
        print_stdout("Residuals, the target less the prediction:")
        for name, value in details["residuals"].items():
            print_stdout(f"  {name:<18} {formatter(value)}")
        if details["r2"] is not None:
            print_stdout()
            print_stdout(f"R squared, the share of the variance that is explained: {details['r2']:.4f}")
    else:
        format_line = "{rows:>9} {precision:>10} {recall:>7} {f1:>7}  {name}".format
        print_stdout(format_line(rows="rows", precision="precision", recall="recall", f1="F1", name="class"))
        specs = {"precision": ".2%", "recall": ".2%", "f1": ".4f"}  # The same precision as the scores above.
        for record in details["classes"]:
            fields = {key: "" if record[key] is None else format(record[key], spec) for key, spec in specs.items()}
            print_stdout(format_line(rows=f"{record['rows']:,}", name=record["class"], **fields))
        print_thresholds(ranking)


def _evaluate_file(model: Model, data_path: Path, file_options: FileOptions) -> tuple[Evaluation, int, np.ndarray]:
    """Return the evaluation, the number of its rows that the temporal ensemble predicted, and each row's hash."""
    target, output_chunks, target_chunks, hash_chunks, later_count = model.target, [], [], [], 0
    unseen_classes: list[str] = []
    reader = QueryReader(model.dataset)
    with Progress("Evaluating") as progress:
        for table, queries in iter_queries(
            model.dataset, model.target.column_index, data_path, None, file_options, reader
        ):
            output_chunks.append(model.predict_outputs(queries))
            target_chunks.append(_read_target_values(table, reader, model, unseen_classes))
            hash_chunks.append(_hash_labeled_rows(queries, target_chunks[-1]))
            later_count += count_later_queries(model, queries, ~np.isnan(target_chunks[-1]))
            progress.update(table.raw_table.fraction_read)
    y_true, outputs = np.concatenate(target_chunks), np.concatenate(output_chunks)
    has_target = ~np.isnan(y_true)
    if not has_target.any():
        raise ValueError(f"No row of {data_path} has a target in {target.name!r}.")
    if not has_target.all():
        log_warning(f"skipped {format_count(int(np.sum(~has_target)), 'row')} with no target.")
    prior, outputs, y_true = target.compute_prior(), outputs[has_target], y_true[has_target]
    if target.classes is not None:
        y_true = y_true.astype(np.int64)
    if unseen_classes:
        log_warning(f"the model has no class {format_list(unseen_classes)}, so those rows count as misclassified.")
        target = replace(target, classes=np.array([*np.asarray(target.classes).tolist(), *unseen_classes], object))
        prior, outputs = np.pad(prior, (0, len(unseen_classes))), np.pad(outputs, ((0, 0), (0, len(unseen_classes))))
    evaluation = Evaluation(y_true=replace(target, values=y_true, sample_weights=None), outputs=outputs, baseline=prior)
    return evaluation, later_count, np.concatenate(hash_chunks)[has_target]


def _read_target_values(table: FileTable, reader: QueryReader, model: Model, unseen_classes: list[str]) -> np.ndarray:
    """Return each row's target value or class index, or NaN. Append classes that `model` lacks to `unseen_classes`."""
    target = model.target
    target_index = None
    if table.has_names and model.dataset.has_names:
        target_index = match_names([target.name], table.names)[0]
    elif len(table.names) == len(model.dataset.input_names) + 1:
        target_index = len(model.dataset.input_names) if target.column_index is None else target.column_index
    if target_index is None or target_index >= len(table.names):
        raise ValueError(
            f"{table.raw_table.source} lacks the target column {target.name!r}. To predict it, use `nearkin predict`."
        )
    raw_values = table.columns[target_index]
    if target.classes is None:
        target_column = NumberColumn(target.name, format=target.format, unit=target.unit)
        return reader.read_target(target_column, raw_values, table.parser)
    labels, classes = table.parser.parse_text(raw_values), tuple(map(str, target.classes))
    # A numeric label also matches a class by value: 1.50 matches 1.5.
    by_value = dict(zip(pl.Series(classes).cast(pl.Float64, strict=False), classes, strict=True))
    by_value = {key: label for key, label in by_value.items() if key is not None and abs(key) < FLOAT64_INTEGER_LIMIT}
    matched = labels.cast(pl.Float64, strict=False).replace_strict(by_value, default=labels, return_dtype=pl.String)
    labels = labels.zip_with(labels.is_in(classes), matched)
    class_indices, extended_column = CategoryColumn(target.name, (*classes, *unseen_classes)).to_values(labels)
    unseen_classes[:] = extended_column.categories[len(classes) :]
    return class_indices


def _hash_labeled_rows(dataset: Dataset, target_values: np.ndarray) -> np.ndarray:
    """Return a 64-bit hash of each row's values and target."""
    columns = (replace_nan_with_sentinel(values.astype(np.float64)) for values in [*dataset.values.T, target_values])
    return sum((hash_column(values, index) for index, values in enumerate(columns)), np.zeros(len(dataset), np.uint64))


def _report_training_overlap(model: Model, row_hashes: np.ndarray) -> int:
    """Return how many of `row_hashes` match a training row, and log a warning unless chance explains them.

    A new row matches by chance about as often as one training row matches another (the Good-Turing estimate).
    """
    training_hashes = np.sort(_hash_labeled_rows(model.dataset, model.target.values))
    distinct_hashes, counts = np.unique(training_hashes, return_counts=True)
    match_count, row_count = int(np.isin(row_hashes, distinct_hashes).sum()), len(row_hashes)
    chance_rate = 1 - np.sum(counts == 1) / len(training_hashes)
    standard_error = np.sqrt(chance_rate * (1 - chance_rate) * (1 / row_count + 1 / len(training_hashes)))
    exceeds_chance = match_count / row_count > chance_rate + MIN_Z_SCORE * standard_error
    if exceeds_chance or np.array_equal(np.sort(row_hashes), training_hashes):
        log_warning(
            f"found {match_count:,} of {format_count(row_count, 'row')} among the training rows, with the same "
            "values and target, so the scores are likely optimistic. "
            "Evaluate on rows that the model was not fitted on."
        )
    return match_count


def _iter_class_scores(evaluation: Evaluation) -> Iterator[dict[str, Any]]:
    """Yield each class's label, support, precision, recall and F1. An undefined score is None."""
    y_true = evaluation.y_true
    counts = count_class_outcomes(y_true.apply_decision_rule(evaluation.outputs), y_true)
    labels = np.asarray(y_true.classes).tolist()
    for label, true_positives, support, predicted_count in zip(labels, *counts, strict=True):
        denominators = {"precision": predicted_count, "recall": support, "f1": (support + predicted_count) / 2}
        scores = {name: true_positives / total if total else None for name, total in denominators.items()}
        yield {"class": label, "rows": int(support), **scores}


def _summarize_residuals(evaluation: Evaluation) -> dict[str, Any]:
    """Return the mean and quantiles of the residuals, and R squared."""
    y_true, y_pred = evaluation.y_true, evaluation.outputs[:, 0]
    residuals = y_true.values - y_pred
    levels = {"lowest": 0, "5%": 0.05, "25%": 0.25, "median": 0.5, "75%": 0.75, "95%": 0.95, "highest": 1}
    quantiles = {name: float(np.quantile(residuals, level)) for name, level in levels.items()}
    return {
        "residuals": {"mean": float(residuals.mean()), **quantiles},
        "r2": summarize_errors(y_true, y_pred).r_squared,
    }
