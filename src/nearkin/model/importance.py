"""Permutation importance: the increase in a model's loss on held-out rows when one column is permuted among them.

The loss is RMSE or log-loss. The error rate would be unsuitable: with a rare class, it hardly changes even if the
column that predicts that class is permuted.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from nearkin._sampling import sample_indices
from nearkin.model.member import EnsembleMember
from nearkin.preprocessing.dataset import Dataset
from nearkin.preprocessing.target import Target

# The training rows of a fold model, and their values. More make it closer to the model of all rows, and slower.
MAX_FOLD_ROWS, MAX_FOLD_VALUES = 10_000, 1_000_000

# The queries of all permutations together: per table row, in total, and in values. More reduce the standard errors,
# and slow the first `save`.
QUERIES_PER_ROW, MAX_QUERIES, MAX_QUERY_VALUES = 2, 16_000, 30_000_000

# The minimum queries in total and per permutation, for small tables.
MIN_QUERIES, MIN_QUERIES_PER_PERMUTATION = 2000, 40

# Query values that are predicted in one call. More use more memory, and amortize the fixed cost of a call.
MAX_VALUES_PER_CALL = 1 << 21

# With more columns, the query budget leaves too few rows per permutation for a useful estimate.
MAX_IMPORTANCE_COLUMNS = 2000

# Permutations of each column of a small table. More reduce the noise.
MAX_REPEATS = 5

# Columns are first permuted in at most this many blocks. About as many bisections of the most important blocks then
# isolate single columns.
MAX_BLOCKS = 64

# The weight of the uniform distribution in each probability, so that one confident error cannot dominate the log-loss.
PROBABILITY_SMOOTHING = 0.01

# The importance, in standard errors, that is significant. An irrelevant column reaches it about once in 160 times.
MIN_Z_SCORE = 2.5

NO_IMPORTANCES_MESSAGE = (
    "This model has no column importances. "
    f"They require held-out rows and at most {MAX_IMPORTANCE_COLUMNS:,} columns. "
    "If it was saved in format 1, fit it again."
)

Predictor = Callable[[Dataset], np.ndarray]


class Importances(NamedTuple):
    """The loss increase of each column. NaN if the table is so wide that the column was not permuted alone."""

    loss_increases: np.ndarray
    standard_errors: np.ndarray

    @property
    def ranked_columns(self) -> list[int]:
        """The indices of the measured columns, by descending importance."""
        return [
            index
            for index in np.argsort(-self.loss_increases, kind="stable").tolist()
            if not np.isnan(self.loss_increases[index])
        ]

    def is_significant(self, column_index: int) -> bool:
        """Return whether the importance of the column at `column_index` is significantly above 0."""
        return bool(self.loss_increases[column_index] > MIN_Z_SCORE * self.standard_errors[column_index])

    def to_named_dict(self, names: Sequence[str]) -> dict[str, float]:
        """Return the measured importances in descending order, keyed by the column `names`."""
        return {names[index]: float(self.loss_increases[index]) for index in self.ranked_columns}


class FoldModel(NamedTuple):
    """Members that were learned and selected without the rows `test`. They store no rows: `train` indexes those."""

    members: tuple[EnsembleMember, ...]
    train: np.ndarray
    test: np.ndarray

    def reindex_rows(self, old_numbers: np.ndarray, new_numbers: np.ndarray, dataset: Dataset) -> FoldModel:
        """Return a copy for a model whose rows had `old_numbers`, and are now `dataset` with `new_numbers`."""
        train, test = (np.flatnonzero(np.isin(new_numbers, old_numbers[rows])) for rows in (self.train, self.test))
        empty_dataset = dataset.take(np.arange(0))  # The old schema would retain the texts of removed rows.
        return FoldModel(tuple(replace(member, dataset=empty_dataset) for member in self.members), train, test)


def build_fold_model(members: Sequence[EnsembleMember], train: np.ndarray, test: np.ndarray) -> FoldModel:
    """Return the fold model of `members`, with a bounded sample of the row indices `train`."""
    max_rows = min(MAX_FOLD_VALUES // min(len(members[0].dataset.schema), MAX_IMPORTANCE_COLUMNS), MAX_FOLD_ROWS)
    return FoldModel(tuple(member.drop_rows() for member in members), sample_indices(max_rows, train), test)


def get_loss_title(target: Target) -> str:
    """Return the name of the loss in which the importances for `target` are measured."""
    return "RMSE" if target.classes is None else "log-loss"


def compute_permutation_importances(
    dataset: Dataset, target: Target, folds: Iterable[tuple[Predictor, np.ndarray]]
) -> Importances:
    """Measure the columns of `dataset`. Each of `folds` is a predictor and the indices of its held-out rows."""
    column_count = len(dataset.schema)
    permutation_count = min(column_count + 1, 3 * MAX_BLOCKS)
    budget = max(QUERIES_PER_ROW * len(dataset), MIN_QUERIES, MIN_QUERIES_PER_PERMUTATION * permutation_count)
    query_count = min(budget, MAX_QUERIES, MAX_QUERY_VALUES // column_count) // permutation_count
    measure_blocks = _PermutationEvaluator(dataset, target, list(folds), query_count).measure_blocks
    edges = np.linspace(0, column_count, min(column_count, MAX_BLOCKS) + 1).astype(np.int64).tolist()
    block_estimates = measure_blocks([range(*bounds) for bounds in pairwise(edges)])
    bisection_count = 0
    while bisection_count < MAX_BLOCKS and (candidates := [block for block in block_estimates if len(block) > 1]):
        while len(block := max(candidates, key=block_estimates.__getitem__)) > 1:
            candidates = [block[: len(block) // 2], block[len(block) // 2 :]]
            del block_estimates[block]
            block_estimates |= measure_blocks(candidates)
            bisection_count += 1
    estimates = [block_estimates.get(range(index, index + 1), (np.nan, np.nan)) for index in range(column_count)]
    return Importances(*np.array(estimates).T)


def _compute_inclusion_probabilities(y_true: Target, sample_size: int) -> np.ndarray:
    """Return each row's probability of being in a sample of about `sample_size` rows.

    It is higher in a rare class, whose rows affect the log-loss most.
    """
    if y_true.classes is None or sample_size >= len(y_true.values):
        return np.full(len(y_true.values), min(sample_size / len(y_true.values), 1))
    weights = np.bincount(y_true.values)[y_true.values] ** -0.5
    return np.asarray(np.minimum(sample_size * weights / weights.sum(), 1))


class _PermutationEvaluator:
    """A sample of held-out rows as queries. Each repeat of a row takes its permuted values from another sampled row."""

    def __init__(
        self, dataset: Dataset, target: Target, folds: list[tuple[Predictor, np.ndarray]], query_count: int
    ) -> None:
        rng = np.random.default_rng(0)
        test_rows = np.concatenate([test for _, test in folds])
        probabilities = _compute_inclusion_probabilities(target.take(test_rows), query_count)
        is_sampled = rng.random(len(test_rows)) < probabilities
        rows = test_rows[is_sampled]
        self._repeat_count = int(np.clip(query_count // len(rows), 1, MAX_REPEATS))
        permutations = np.column_stack([rng.permutation(rows) for _ in range(self._repeat_count)])
        query_rows = np.repeat(rows, self._repeat_count)
        self._queries, self._y_true = dataset.take(query_rows), target.take(query_rows)
        self._permuted = dataset.values[permutations.ravel()]
        sample_weights = 1 if target.sample_weights is None else target.sample_weights[rows]
        self._weights = sample_weights / probabilities[is_sampled]
        row_folds = np.repeat(np.arange(len(folds)), [len(test) for _, test in folds])
        query_folds = np.repeat(row_folds[is_sampled], self._repeat_count)
        self._folds = [(folds[index][0], query_folds == index) for index in np.unique(query_folds)]
        (self._baseline_losses,) = self._compute_losses([range(0)])

    def measure_blocks(self, blocks: list[range]) -> dict[range, tuple[float, float]]:
        """Return the loss increase and its standard error for each of `blocks`, whose columns are permuted jointly."""
        batch_size = max(
            MAX_VALUES_PER_CALL // (self._permuted.size + len(self._permuted) * self._y_true.output_count), 1
        )
        starts = range(0, len(blocks), batch_size)
        losses = np.concatenate([self._compute_losses(blocks[start : start + batch_size]) for start in starts])
        increases, weights = losses - self._baseline_losses, self._weights / self._weights.sum()
        if self._y_true.classes is None:  # sqrt(a) - sqrt(b) = (a - b) / (sqrt(a) + sqrt(b))
            rmse_sums = np.sqrt(losses @ weights) + np.sqrt(self._baseline_losses @ weights)
            increases /= np.where(rmse_sums > 0, rmse_sums, 1)[:, None]
        means = increases @ weights
        standard_errors = np.linalg.norm(weights * (increases - means[:, None]), axis=1)
        return dict(zip(blocks, zip(means, standard_errors, strict=True), strict=True))

    def _compute_losses(self, blocks: list[range]) -> np.ndarray:
        """Return each row's log-loss or squared error, averaged over its repeats, with each of `blocks` permuted."""
        is_permuted = np.array([np.isin(np.arange(self._permuted.shape[1]), block) for block in blocks])[:, None]
        outputs = np.empty((len(blocks), len(self._queries), self._y_true.output_count))
        for predict, mask in self._folds:
            values = np.concatenate(np.where(is_permuted, self._permuted[mask], self._queries.values[mask]))
            outputs[:, mask] = np.split(predict(replace(self._queries, values=values)), len(blocks))
        if self._y_true.classes is None:
            losses = (outputs[..., 0] - self._y_true.values) ** 2
        else:
            p_true = outputs[:, np.arange(len(self._queries)), self._y_true.values]
            losses = -np.log((1 - PROBABILITY_SMOOTHING) * p_true + PROBABILITY_SMOOTHING / self._y_true.output_count)
        return np.asarray(losses.reshape(len(blocks), -1, self._repeat_count).mean(axis=2))
