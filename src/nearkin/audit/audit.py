"""Run the data quality checks, and present their results as a data frame or as a list of findings.

A model's audit covers label errors, conflicting targets, outliers and leaks. A table with no target is audited for
outliers, exact duplicates and near duplicates.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import polars as pl

from nearkin._fork_safety import require_polars
from nearkin._logging import format_count, format_list
from nearkin.audit.label_errors import LabelErrorScorer, find_leaking_columns, format_leak_warning
from nearkin.audit.near_duplicates import Duplicates
from nearkin.audit.outliers import OutlierScorer, OutlierScores
from nearkin.audit.spill_tree import select_rescore_candidates
from nearkin.inspection.column_profile import (
    build_id_series,
    build_result_frame,
    build_row_metadata_columns,
    decode_column,
    decode_rows,
    format_distinct_values,
    get_target_formatter,
)
from nearkin.model.duplicate_leakage import group_identical_rows, replace_nan_with_sentinel
from nearkin.model.ensemble import Model, cache_per_model
from nearkin.model.metadata import RowMetadata
from nearkin.preprocessing.dataset import Dataset
from nearkin.preprocessing.row_ids import RowIds
from nearkin.preprocessing.schema_inference import CONSTANT_REASON
from nearkin.search.results import NO_ROW

# A label error is reported from this suspicion: another class leads by 0.8, or the residual is 4.2 dispersions.
SUSPICION_THRESHOLD = 0.9


class Finding(NamedTuple):
    """A summary sentence, and a table of its top examples. report/page.html reads these fields by name."""

    text: str
    headings: tuple[str, ...] = ()
    rows: tuple[tuple[str, ...], ...] = ()


class ModelAudit(NamedTuple):
    """The results for some training rows of a model, in descending order of suspicion."""

    model: Model
    row_indices: np.ndarray
    predictions: np.ndarray  # Leave-one-out.
    suspicion: np.ndarray
    conflicts: np.ndarray  # The index of an identical row with a different target, or NO_ROW.
    outlier_scores: OutlierScores  # Its `is_estimated` also covers `suspicion`.
    leaks: list[str] | None  # None if the table is too small to test.

    def to_frame(self) -> pl.DataFrame:
        """Return one row per audited row: its results, and then its input values."""
        model, metadata, row_indices = self.model, self.model.row_metadata, self.row_indices
        results = {
            **build_row_metadata_columns(metadata, row_indices),
            "target": model.target.decode_labels(model.target.values[row_indices]).tolist(),
            "predicted": model.target.decode_labels(self.predictions).tolist(),
            "suspicion": self.suspicion,
            **_build_reference_columns("conflicts_with", metadata, self.conflicts),
            **_build_outlier_columns(_get_outlier_scorer(model), row_indices, self.outlier_scores),
            "leak": pl.repeat(", ".join(self.leaks or ()) or None, len(row_indices), dtype=pl.String, eager=True),
        }
        return build_result_frame(results, decode_rows(model, model.dataset.values[row_indices]))

    def format_leak_summary(self) -> str:
        """Return a sentence with the result of the leak check."""
        if self.leaks is None:
            return "The table is too small to look for leaks."
        return format_leak_warning(self.model, self.leaks) if self.leaks else "No column gives the target away."

    def build_findings(self, max_examples: int) -> list[Finding]:
        """Return one finding per check, each with up to `max_examples` rows."""
        model, target, scores = self.model, self.model.target, self.outlier_scores

        def format_target(value: Any) -> str:
            return get_target_formatter(model)(value if target.classes is None else target.classes[value])

        def describe_row(row: int) -> tuple[str, ...]:
            return model.row_metadata.format_label(row), format_target(target.values[row])

        def build_finding(
            row_count: int,
            description: str,
            headings: tuple[str, ...],
            examples: np.ndarray,
            format_details: Callable[[int], tuple[str, ...]],
        ) -> Finding:
            rows = tuple((*describe_row(self.row_indices[i]), *format_details(i)) for i in examples[:max_examples])
            text = f"{_format_subject(row_count, 'has', 'have')} {description}."
            return Finding(text, ("", target.name, *headings), rows)

        suspects = np.flatnonzero(self.suspicion >= SUSPICION_THRESHOLD)
        conflicting = np.flatnonzero(self.conflicts != NO_ROW)
        # A group of identical rows is listed once, by its row with the highest suspicion.
        group_ids = group_identical_rows(model.dataset.values).group_ids[self.row_indices[conflicting]]
        representatives = np.unique(group_ids, return_index=True)[1]
        scorer = _get_outlier_scorer(model)
        return [
            Finding(self.format_leak_summary()),
            build_finding(
                len(suspects),
                "a target that the nearest rows strongly contradict",
                ("others say", "suspicion"),
                suspects[~scores.is_estimated[suspects]],
                lambda index: (format_target(self.predictions[index]), f"{self.suspicion[index]:.3f}"),
            ),
            build_finding(
                len(conflicting),
                "the same cells as another row, but another target",
                ("same cells as", "which has"),
                conflicting[np.sort(representatives)],
                lambda index: describe_row(self.conflicts[index]),
            ),
            _build_outlier_finding(scorer, self.row_indices, scores, max_examples, describe_row, target.name),
            *_build_approximation_findings(scores),
        ]


def audit_model(
    model: Model, row_indices: np.ndarray, on_progress: Callable[[float], None] = lambda fraction: None
) -> ModelAudit:
    """Audit the training rows `row_indices` of `model`.

    Each is compared with all other rows. In a large table, a spill tree first selects the rows that need that.
    """
    require_polars("The audit")
    label_scorer = LabelErrorScorer(model, row_indices, on_progress)
    top_suspects = select_rescore_candidates(label_scorer.compute_scores()[1])
    scores = _get_outlier_scorer(model).score_rows(row_indices, exact_indices=top_suspects)
    top_outliers = select_rescore_candidates(np.where(scores.is_estimated, 0, scores.relative_knn_distance))
    label_scorer.rescore_exactly(np.union1d(top_suspects, top_outliers))
    scores = scores._replace(is_estimated=scores.is_estimated | label_scorer.is_estimated)
    predictions, suspicion = label_scorer.compute_scores()
    order = np.argsort(-suspicion, kind="stable")
    return ModelAudit(
        model=model,
        row_indices=row_indices[order],
        predictions=predictions[order],
        suspicion=suspicion[order],
        conflicts=_find_conflicts(model)[row_indices[order]],
        outlier_scores=OutlierScores(*(field[order] for field in scores)),
        leaks=find_leaking_columns(model),
    )


def _find_conflicts(model: Model) -> np.ndarray:
    """Return, for each training row of `model`, an identical row with a different target, or NO_ROW."""
    groups, y = group_identical_rows(model.dataset.values), model.target.values
    representatives = groups.representative_indices[groups.group_ids]
    differs = y != y[representatives]
    first_differing_rows = np.full(len(groups.representative_indices), NO_ROW)
    conflicting_groups, first_indices = np.unique(groups.group_ids[differs], return_index=True)
    first_differing_rows[conflicting_groups] = np.flatnonzero(differs)[first_indices]
    return np.where(differs, representatives, first_differing_rows[groups.group_ids])


@cache_per_model
def _get_outlier_scorer(model: Model) -> OutlierScorer:
    return OutlierScorer(model.dataset, n_jobs=model.members[0].n_jobs)


class TableAudit(NamedTuple):
    """The results for all rows of a table with no target."""

    metadata: RowMetadata
    outlier_scorer: OutlierScorer
    outlier_scores: OutlierScores
    dataset: Dataset  # Compared for duplicates. It may include name columns, which the outlier scores ignore.
    duplicates: Duplicates

    def to_frame(self) -> pl.DataFrame:
        """Return the results and the input values of every row, in descending order of outlier score."""
        near_duplicate_of, all_rows = self.duplicates.near_duplicate_of, np.arange(len(self.dataset))
        differences = np.full(len(near_duplicate_of), None)
        for row in np.flatnonzero(near_duplicate_of != NO_ROW).tolist():
            differences[row] = "; ".join(
                f"{name} = {value} (there: {other_value})" for name, value, other_value in self._list_differences(row)
            )
        results = {
            **build_row_metadata_columns(self.metadata, all_rows),
            **_build_outlier_columns(self.outlier_scorer, all_rows, self.outlier_scores),
            **_build_reference_columns("copy_of", self.metadata, self.duplicates.copy_of),
            **_build_reference_columns("near_duplicate_of", self.metadata, near_duplicate_of),
            "differs_in": pl.Series(differences.tolist(), dtype=pl.String),
        }
        return _build_sorted_frame(results, self.dataset, self.outlier_scores)

    def build_findings(self, max_examples: int) -> list[Finding]:
        """Return one finding per check, each with up to `max_examples` rows."""
        format_row, all_rows, scores = self.metadata.format_label, np.arange(len(self.dataset)), self.outlier_scores
        return [
            _build_outlier_finding(self.outlier_scorer, all_rows, scores, max_examples, lambda row: (format_row(row),)),
            self._build_copy_finding(max_examples),
            self._build_near_duplicate_finding(max_examples),
            *_build_approximation_findings(scores),
        ]

    def _build_copy_finding(self, max_examples: int) -> Finding:
        copy_of, format_row = self.duplicates.copy_of, self.metadata.format_label
        copies = np.flatnonzero(copy_of != NO_ROW)
        ignored = [name for name, reason in self.dataset.dropped_columns.items() if reason != CONSTANT_REASON]
        exceptions = f", apart from {format_list(name or 'the first column' for name in ignored)}" if ignored else ""
        text = f"{_format_subject(len(copies), 'repeats', 'repeat')} an earlier row exactly{exceptions}."
        significant = copies[self.duplicates.is_significant[copies]]
        if chance_count := len(copies) - len(significant):
            subject = f"For {chance_count:,} of them that" if len(significant) else "That"
            text += f" {subject} may be chance: the cells are too common to tell."
        # Frequent values under a different ID do not indicate a duplicate, so those rows are not listed.
        examples = significant if self.metadata.ids else np.append(significant, np.setdiff1d(copies, significant))
        rows = tuple((format_row(row), format_row(copy_of[row])) for row in examples[:max_examples])
        return Finding(text, ("", "same cells as"), rows)

    def _build_near_duplicate_finding(self, max_examples: int) -> Finding:
        near_duplicate_of, format_row = self.duplicates.near_duplicate_of, self.metadata.format_label
        rows, table = np.flatnonzero(near_duplicate_of != NO_ROW), []
        for row in rows[np.argsort(-self.duplicates.excess_weight[rows], kind="stable")][:max_examples]:
            for index, (name, value, other_value) in enumerate(self._list_differences(row)):
                prefix = ("", "") if index else (format_row(row), format_row(near_duplicate_of[row]))
                table.append((*prefix, f"{name} = {value}", other_value))
        text = _format_subject(
            len(rows), "looks like a near duplicate of another.", "look like near duplicates of others."
        )
        return Finding(text, ("", "is like", "but has", "in place of"), tuple(table))

    def _list_differences(self, row: int) -> list[tuple[str, ...]]:
        """Return (column name, value, other value) for each column in which `row` differs from its near duplicate."""
        pair, schema = self.dataset.values[[row, self.duplicates.near_duplicate_of[row]]], self.dataset.schema
        column_indices = np.flatnonzero(np.not_equal(*replace_nan_with_sentinel(pair)))
        return [
            (schema[index].name, *format_distinct_values(schema[index], pair[:, index])) for index in column_indices
        ]


def audit_table(metadata: RowMetadata, scorer: OutlierScorer, dataset: Dataset, duplicates: Duplicates) -> TableAudit:
    """Score all rows of `dataset` with `scorer`, and combine those scores with its `duplicates`."""
    require_polars("The audit")
    duplicates = _match_copies_by_id(duplicates, metadata.ids) if metadata.ids else duplicates
    scores = scorer.score_rows(np.arange(len(dataset)))
    return TableAudit(
        metadata=metadata, outlier_scorer=scorer, outlier_scores=scores, dataset=dataset, duplicates=duplicates
    )


def _match_copies_by_id(duplicates: Duplicates, ids: RowIds) -> Duplicates:
    """Mark each row with the ID and the values of an earlier row as its significant copy, even if they are frequent."""
    copy_of, is_significant = duplicates.copy_of.copy(), duplicates.is_significant.copy()
    first_rows: dict[tuple[int, object], int] = {}
    for row in np.flatnonzero(copy_of != NO_ROW).tolist():
        first = int(copy_of[row])
        first_rows.setdefault((first, ids.values[first]), first)
        if ids.values[row] is not None and (earlier := first_rows.setdefault((first, ids.values[row]), row)) != row:
            copy_of[row], is_significant[row] = earlier, True
    return duplicates._replace(copy_of=copy_of, is_significant=is_significant)


def audit_queries(scorer: OutlierScorer, queries: Dataset) -> pl.DataFrame:
    """Score the new rows `queries` against the table of `scorer`, in descending order of outlier score."""
    scores = scorer.score_rows(queries)
    results = {"row": np.arange(len(queries)), **_build_outlier_columns(scorer, queries, scores)}
    return _build_sorted_frame(results, queries, scores)


def _build_sorted_frame(results: dict[str, object], dataset: Dataset, scores: OutlierScores) -> pl.DataFrame:
    """Return the columns `results` followed by those of `dataset`, in descending order of `scores`."""
    columns = zip(dataset.schema, dataset.values.T, strict=True)
    inputs = [decode_column(column, values, values[~np.isnan(values)]).alias(column.name) for column, values in columns]
    return build_result_frame(results, inputs)[np.argsort(-scores.relative_knn_distance, kind="stable")]


def _build_reference_columns(name: str, metadata: RowMetadata, row_indices: np.ndarray) -> dict[str, pl.Series]:
    """Return the columns `name` and `{name}_id`, with the numbers and IDs of `row_indices`, and null for NO_ROW."""
    is_null = pl.Series(row_indices == NO_ROW)
    ids = {f"{name}_id": build_id_series(metadata.ids, row_indices).set(is_null, None)} if metadata.ids else {}
    return {name: pl.Series(metadata.numbers[row_indices]).set(is_null, None), **ids}


def _build_outlier_columns(
    scorer: OutlierScorer, rows: np.ndarray | Dataset, scores: OutlierScores
) -> dict[str, object]:
    """Return the output columns with the `scores` and the anomalous cells of `rows`."""
    exact, estimated = (np.flatnonzero(scores.is_outlier & (scores.is_estimated == flag)) for flag in (False, True))
    cells_by_row, texts = scorer.find_anomalous_cells(rows.take(exact)), np.full(len(rows), None)
    if isinstance(rows, np.ndarray) and len(estimated):
        cells_by_row += scorer.fit_subsample(rows[estimated]).find_anomalous_cells(scorer.dataset.take(rows[estimated]))
    for index, cells in zip(np.append(exact, estimated), cells_by_row, strict=True):
        descriptions = (f"{cell.column} = {cell.value} (similar rows: {cell.expected})" for cell in cells)
        texts[index] = "; ".join(descriptions) or None
    return {
        "outlier": scores.is_outlier,
        "remoteness": scores.relative_knn_distance,
        "odd_cells": pl.Series(texts.tolist(), dtype=pl.String),
        **({"estimated": scores.is_estimated} if scores.is_estimated.any() else {}),
    }


def _build_outlier_finding(
    scorer: OutlierScorer,
    row_indices: np.ndarray,
    scores: OutlierScores,
    max_examples: int,
    describe_row: Callable[[int], tuple[str, ...]],
    *headings: str,
) -> Finding:
    """List one table row per anomalous cell. `describe_row` returns a row's name and its values for `headings`."""
    outliers, table = np.flatnonzero(scores.is_outlier), []
    examples = outliers[~scores.is_estimated[outliers]]
    examples = examples[np.argsort(-scores.relative_knn_distance[examples], kind="stable")][:max_examples]
    for index, cells in zip(examples, scorer.find_anomalous_cells(row_indices[examples]), strict=True):
        prefix = (*describe_row(row_indices[index]), f"{scores.relative_knn_distance[index]:,.1f}x")
        for details in [(f"{cell.column} = {cell.value}", cell.expected) for cell in cells] or [("none alone", "")]:
            table.append((*prefix, *details))
            prefix = ("",) * len(prefix)
    text = f"{_format_subject(len(outliers), 'is', 'are')} unusually far from the nearest other rows."
    return Finding(text, ("", *headings, "remoteness", "odd cell", "similar rows have"), tuple(table))


def _build_approximation_findings(scores: OutlierScores) -> list[Finding]:
    """Return a notice if any of `scores` is an estimate, and otherwise an empty list."""
    text = (
        "In a table this large, each row is first checked against a few thousand around it, so the counts may be "
        f"a little off. The {np.sum(~scores.is_estimated):,} rows that stood out most were then checked against all."
    )
    return [Finding(text)] if scores.is_estimated.any() else []


def _format_subject(row_count: int, singular_verb: str, plural_verb: str) -> str:
    """Return the start of a sentence about `row_count` rows, such as "No row has" or "3 rows have"."""
    return (
        f"{format_count(row_count, 'row') if row_count else 'No row'} {plural_verb if row_count > 1 else singular_verb}"
    )
