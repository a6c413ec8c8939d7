"""Compact encodings of high-cardinality categorical columns, for a table that one-hot encoding would make too wide.

`LowDiscrepancyEncoder` gives each category a short unsupervised code.

`TargetEncoder` gives each category its effect on the target, in an additive model of the coded columns. The effects are
shrunk towards 0 like random effects, and cross-fitted, so that no row's target leaks into its own coordinates. Training
rows are recognized by a hash of their values, so a point still depends only on those values.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import ClassVar, Self

import numpy as np
import scipy

from nearkin.preprocessing.column_types.base import DatasetLike, ProjectionCache, TargetEncodingContext
from nearkin.preprocessing.column_types.categorical import (
    UNSEEN,
    OneHotEncoder,
    assign_coordinates,
    rank_by_frequency,
    to_levels,
)
from nearkin.preprocessing.column_types.feature import MAX_ENCODING_ROWS
from nearkin.preprocessing.feature_extraction.projection import FOLD_COUNT, TrainingExamples
from nearkin.preprocessing.transform import StateDict, are_valid_indices, validate_state
from nearkin.search.engines.deduplicate import hash_rows
from nearkin.search.results import find_in_sorted

# The limit on the one-hot coordinates of a table. Fitting and search time are linear in the coordinates, but up to here
# one-hot encoding is slightly more accurate. Above it, the smallest columns keep RETAINED_ONE_HOT_COORDINATES in total.
MAX_ONE_HOT_COORDINATES, RETAINED_ONE_HOT_COORDINATES = 128, 32

# A column with at most this many one-hot coordinates keeps them, since a code and an effect would save little. A wide
# table may have this many per column, since it would be slow even if it were numeric.
LOW_CARDINALITY_LIMIT = 4

# The coordinates that all coded columns share, and the limit for one. More make category distances more uniform.
TOTAL_CODE_LENGTH, MAX_CODE_LENGTH = 20, 4

# The increments, modulo 1, of each code coordinate from one rank to the next. Irrational ones give low discrepancy.
CODE_INCREMENTS = np.array([(1 + np.sqrt(5)) / 2, *np.sqrt([3, 7, 11])])

# The initial weight of a column's code in metric learning, relative to a numeric column. More obscures the effects.
INITIAL_CODE_WEIGHT = 0.2

# The initial weight of an effect that has the variance of the target, relative to a numeric column.
INITIAL_EFFECT_WEIGHT = 3.0

# More rounds take longer. In the first, the effects of later columns still count as noise.
BACKFITTING_ROUNDS = 4


def choose_code_lengths(level_counts: dict[int, np.ndarray], column_count: int) -> dict[int, int]:
    """Return the code length of each column that should not be one-hot encoded, by column index.

    `level_counts` covers the categorical columns of a table with `column_count` columns. Columns of equal cardinality
    are treated equally, so the result is independent of the column order.
    """
    one_hot_sizes = {index: int(assign_coordinates(counts).max()) + 1 for index, counts in level_counts.items()}
    if sum(one_hot_sizes.values()) <= max(MAX_ONE_HOT_COORDINATES, LOW_CARDINALITY_LIMIT * column_count):
        return {}
    sizes = np.sort([*one_hot_sizes.values()])
    min_size = max(sizes[np.cumsum(sizes) > RETAINED_ONE_HOT_COORDINATES][0], LOW_CARDINALITY_LIMIT + 1)
    coded_columns = [index for index, size in one_hot_sizes.items() if size >= min_size]
    return {index: min(max(TOTAL_CODE_LENGTH // len(coded_columns), 1), MAX_CODE_LENGTH) for index in coded_columns}


@dataclass(frozen=True, eq=False)
class LowDiscrepancyEncoder:
    """An `Encoding` of each level as a point of a low-discrepancy sequence in a cube, at mean distance 1.

    The most frequent levels come first in the sequence, so they are well separated. An unseen level is at the center.
    """

    name: ClassVar[str] = "codes"

    ranks: dict[int, np.ndarray]  # By column index: the index of each level in the sequence, or UNSEEN.
    code_length: int

    @classmethod
    def fit(cls, level_counts: dict[int, np.ndarray], code_lengths: dict[int, int]) -> Self:
        ranks = {i: np.where(level_counts[i] > 0, rank_by_frequency(level_counts[i]), UNSEEN) for i in code_lengths}
        return cls(ranks, max(code_lengths.values()))

    @cached_property
    def coordinate_to_column(self) -> np.ndarray:
        return np.repeat([*self.ranks], self.code_length)

    @property
    def initial_weights(self) -> float:
        return INITIAL_CODE_WEIGHT / self.code_length**0.5

    def encode(self, dataset: DatasetLike, power: int) -> tuple[np.ndarray, np.ndarray]:
        columns = [table.take(to_levels(dataset.values[:, index]), mode="clip") for index, table in self.ranks.items()]
        is_unseen = (ranks := np.column_stack(columns)) == UNSEEN
        codes = np.where(is_unseen[:, :, None], 0, ranks[:, :, None] * CODE_INCREMENTS[: self.code_length] % 1 - 0.5)
        # Two uniform numbers differ by 1/3 on average, and by 1/6 when squared. From the center, by 1/4 and 1/12.
        side_length, offset = (3 / self.code_length, 0.25) if power == 1 else (np.sqrt(6 / self.code_length), 0.5)
        return side_length * codes.reshape(len(dataset), len(self.coordinate_to_column)), offset * is_unseen.sum(axis=1)

    def to_dict(self) -> StateDict:
        return {"columns": [*self.ranks], "ranks": [*self.ranks.values()], "width": self.code_length}

    @classmethod
    def from_dict(cls, state: StateDict, dataset: DatasetLike, /) -> Self:
        ranks = {int(i): np.array(table, np.int64) for i, table in zip(state["columns"], state["ranks"], strict=True)}
        validate_state(
            len(ranks) > 0 and ranks.keys() <= {*dataset.find_encoded_columns(OneHotEncoder)},
            "a coded column is not categorical",
        )
        has_valid_shape = all(table.ndim == 1 and len(table) > 0 for table in ranks.values())
        validate_state(has_valid_shape and state["width"] in range(1, MAX_CODE_LENGTH + 1), "invalid category codes")
        return cls(ranks, int(state["width"]))


@dataclass(frozen=True, eq=False, kw_only=True)
class TargetEncoder:
    """An `Encoding` with a few coordinates for each column's effect, and then their sum if there are several."""

    name: ClassVar[str] = "effects"

    tables: dict[int, np.ndarray]  # By column index: levels by folds by outputs. The last level is all 0.
    components: dict[int, np.ndarray]  # By column index: outputs by coordinates.
    training_hashes: np.ndarray  # Of the distinct training rows, sorted.
    folds: np.ndarray  # The fold in which each of those rows was held out.
    initial_weights: np.ndarray | float = 1.0  # Only metric learning needs them, so they are not saved.

    @classmethod
    def fit(cls, dataset: DatasetLike, code_lengths: dict[int, int], context: TargetEncodingContext) -> Self | None:
        """Fit at most `code_lengths[i]` coordinates for each column i. Return None if they predict nothing."""
        rng = np.random.default_rng(context.seed)
        row_indices = np.sort(rng.permutation(len(dataset))[:MAX_ENCODING_ROWS])
        hashes = _hash_values(dataset.values[row_indices])
        split_ids = None if context.split_ids is None else context.split_ids[row_indices]
        examples = TrainingExamples.from_rows(hashes, context.target.take(row_indices), split_ids, rng)
        representative_indices = row_indices[np.unique(hashes, return_index=True)[1]]
        levels = {index: to_levels(dataset.values[representative_indices, index]) for index in code_lengths}
        cache, key = context.cache or ProjectionCache(), (cls.name, *(array.tobytes() for array in examples))
        return cache.get_or_fit(key, lambda: cls._fit_examples(examples, levels, code_lengths))

    @classmethod
    def _fit_examples(
        cls, examples: TrainingExamples, levels: dict[int, np.ndarray], code_lengths: dict[int, int]
    ) -> Self | None:
        tables = {index: table for index, table in _backfit_effects(examples, levels).items() if table.any()}
        out_of_fold = {index: table[levels[index], examples.folds] for index, table in tables.items()}
        total = sum(out_of_fold.values(), np.zeros_like(examples.outputs))
        if not examples.compute_significant_covariance(total):
            return None
        components = {i: _compute_components(effects, code_lengths[i]) for i, effects in out_of_fold.items()}
        blocks = [out_of_fold[index] @ components[index] for index in tables] + [total] * (len(tables) > 1)
        weights = INITIAL_EFFECT_WEIGHT * np.hstack(blocks).std(axis=0) / np.sqrt(examples.outputs.var(axis=0).sum())
        return cls(
            tables=tables,
            components=components,
            training_hashes=examples.keys,
            folds=examples.folds,
            initial_weights=weights,
        )

    @cached_property
    def coordinate_to_column(self) -> np.ndarray:
        """The source column of each coordinate. The sum is attributed to the column whose effects vary most."""
        indices = np.repeat([*self.components], [matrix.shape[1] for matrix in self.components.values()])
        dominant = max(self.tables, key=lambda index: self.tables[index].var())
        return np.append(indices, np.full(self.tables[dominant].shape[2] * (len(self.tables) > 1), dominant))

    @cached_property
    def _tables_with_mean_fold(self) -> dict[int, np.ndarray]:
        """`tables` with an extra fold, the mean of the others, for rows that were not in the training sample."""
        return {index: np.hstack([table, table.mean(axis=1, keepdims=True)]) for index, table in self.tables.items()}

    def encode(self, dataset: DatasetLike, power: int) -> tuple[np.ndarray, float]:
        example_indices, is_training_row = find_in_sorted(_hash_values(dataset.values), self.training_hashes)
        folds = np.where(is_training_row, self.folds[example_indices], FOLD_COUNT)
        blocks, total = [], np.zeros(1)
        for index, table in self._tables_with_mean_fold.items():
            effects = table[np.minimum(to_levels(dataset.values[:, index]), len(table) - 1), folds]
            blocks.append(np.einsum("ro,oc->rc", effects, self.components[index]))
            total = total + effects
        return np.hstack(blocks + [total] * (len(blocks) > 1)), 0.0

    def to_dict(self) -> StateDict:
        entries = [{"column": i, "table": table, "axes": self.components[i]} for i, table in self.tables.items()]
        return {"columns": entries, "seen": self.training_hashes, "folds": self.folds.astype(np.int32)}

    @classmethod
    def from_dict(cls, state: StateDict, dataset: DatasetLike, /) -> Self:
        tables = {int(entry["column"]): np.asarray(entry["table"], np.float32) for entry in state["columns"]}
        components = {int(entry["column"]): np.asarray(entry["axes"], np.float64) for entry in state["columns"]}
        hashes, folds = np.asarray(state["seen"], np.int32), np.asarray(state["folds"], np.int32)
        validate_state(
            tables.keys() <= {*dataset.find_encoded_columns(OneHotEncoder)},
            "a target-encoded column is not categorical",
        )
        validate_state(len({table.shape[1:] for table in tables.values()}) == 1, "the effect tables differ in shape")
        for table, matrix in zip(tables.values(), components.values(), strict=True):
            shapes_match = matrix.ndim == 2 and matrix.size > 0 and table.shape[1:] == (FOLD_COUNT, len(matrix))
            validate_state(
                shapes_match and len(table) > 0 and len(matrix) >= matrix.shape[1], "invalid effect table shape"
            )
            validate_state(np.isfinite(table).all() and (np.abs(matrix) < 2).all(), "invalid effect values")
        validate_state(
            hashes.ndim == 1 and len(hashes) > 0 and (np.diff(hashes) > 0).all(), "the row hashes are not sorted"
        )
        validate_state(folds.shape == hashes.shape and are_valid_indices(folds, FOLD_COUNT), "invalid fold indices")
        return cls(tables=tables, components=components, training_hashes=hashes, folds=folds)


def _hash_values(values: np.ndarray) -> np.ndarray:
    """Return a hash of each row of `values`. All NaNs hash equally, whatever their bit patterns."""
    return hash_rows(np.where(np.isnan(values), np.inf, values))


def _backfit_effects(examples: TrainingExamples, levels: dict[int, np.ndarray]) -> dict[int, np.ndarray]:
    """Return each column's effects: the shrunken means of its partial residuals by `levels`, for all folds at once.

    A one-way analysis of variance sets the shrinkage. Arrays are examples or levels, by folds, by outputs.
    """
    train_mask = (examples.folds[:, None] != np.arange(FOLD_COUNT))[:, :, None]
    weights = (examples.weights[:, None, None] * train_mask).astype(np.float32)
    # Center each fold on its training part. Centering on all rows would leak the negated mean of the held-out part.
    means = (weights * examples.outputs[:, None]).sum(axis=0) / np.maximum(weights.sum(axis=0), 1e-30)
    residuals, ones = examples.outputs[:, None] - means, np.ones(len(weights), np.float32)
    indicators = {
        index: scipy.sparse.csc_array((ones, column, np.arange(len(column) + 1)), (column.max() + 2, len(column)))
        for index, column in levels.items()
    }
    tables = {i: np.zeros((matrix.shape[0], *residuals.shape[1:]), np.float32) for i, matrix in indicators.items()}
    for index, indicator in [*indicators.items()] * BACKFITTING_ROUNDS:
        residuals += tables[index][levels[index]]
        weighted, counts = weights * residuals, (indicator @ weights[:, :, 0])[:, :, None]
        sums = (indicator @ weighted.reshape(len(weights), -1)).reshape(tables[index].shape)
        total_squares = float((weighted * residuals).sum())
        between_squares = float((sums * sums / np.maximum(counts, 1e-30)).sum())
        row_count, group_count = int(np.count_nonzero(weights)), int(np.count_nonzero(counts))
        noise_variance = max(total_squares - between_squares, 0) / max(row_count - group_count, 1)
        effect_variance = (
            max(between_squares - group_count * noise_variance, 0) / float(weights.sum())
            if row_count > group_count
            else 0
        )
        tables[index][:] = effect_variance * sums / np.maximum(effect_variance * counts + noise_variance, 1e-30)
        residuals -= tables[index][levels[index]]
    return tables


def _compute_components(effects: np.ndarray, component_count: int) -> np.ndarray:
    """Return the leading `component_count` right singular vectors of `effects`, which is rows by outputs."""
    gram = np.einsum("ro,rp->op", effects, effects, dtype=np.float64)
    return np.linalg.eigh(gram)[1][:, ::-1][:, :component_count].copy()
