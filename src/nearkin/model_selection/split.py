"""Cross-validation: split rows into training and test sets."""

import warnings
from collections.abc import Iterable
from dataclasses import dataclass, replace
from itertools import pairwise
from numbers import Integral
from typing import Any, NamedTuple

import numpy as np
from sklearn import model_selection as splitters
from sklearn.utils import check_random_state

from nearkin._logging import format_count, log_warning
from nearkin._sampling import assign_folds
from nearkin.model.duplicate_leakage import find_excess_duplicates
from nearkin.model.metadata import NOT_TESTED
from nearkin.preprocessing.dataset import Dataset
from nearkin.preprocessing.target import Target

DEFAULT_FOLDS = 5
LEAVE_ONE_OUT = "loo"

# Default temporal validation predicts each of the last three tenths of the rows from all earlier rows. Earlier folds
# would train on far fewer rows than the final model. In a small dataset, a fold has a sixth of the rows, up to 20.
TEMPORAL_FOLDS, TEMPORAL_FOLD_FRACTION, SMALL_TEMPORAL_FOLD_ROWS = 3, 0.1, 20

# Errors are autocorrelated in time, so the standard error comes from a block bootstrap with this many blocks.
BOOTSTRAP_TIME_BLOCKS = 12


class TooFewRowsError(ValueError):
    """There are too few rows for the requested folds, or for every candidate k."""


class Fold(NamedTuple):
    """Training and test row indices. If `test` is None, the rows of `train` are predicted leave-one-out."""

    train: np.ndarray
    test: np.ndarray | None

    @property
    def test_rows(self) -> np.ndarray:
        return self.train if self.test is None else self.test

    @property
    def max_k(self) -> int:
        return len(self.train) - (self.test is None)

    def get_train_rows(self, test_rows: np.ndarray) -> np.ndarray:
        """Return the training rows that may be neighbors of every one of `test_rows`."""
        return np.setdiff1d(self.train, test_rows) if self.test is None else self.train


def _expand_groups(group_ids: np.ndarray, train_groups: np.ndarray, test_groups: np.ndarray) -> Fold:
    """Return the fold of the rows whose `group_ids` are in `train_groups` and in `test_groups`."""
    return Fold(np.flatnonzero(np.isin(group_ids, train_groups)), np.flatnonzero(np.isin(group_ids, test_groups)))


def _build_temporal_folds(time_ranks: np.ndarray, sizes: np.ndarray) -> list[Fold]:
    """Return the default temporal folds. `time_ranks` ranks each row's time, and `sizes` counts the rows per rank."""
    row_count, folds_from_end = len(time_ranks), np.arange(TEMPORAL_FOLDS, 0, -1)
    fold_size = max(TEMPORAL_FOLD_FRACTION * row_count, min(row_count / 6, SMALL_TEMPORAL_FOLD_ROWS))
    starts = np.searchsorted(np.cumsum(sizes), row_count - folds_from_end * fold_size, "right")
    edges = [*np.unique(np.minimum(starts, len(sizes) - folds_from_end).clip(1)), len(sizes)]
    return [_expand_groups(time_ranks, np.arange(start), np.arange(start, stop)) for start, stop in pairwise(edges)]


def _run_splitter(cv: Any, y: np.ndarray, groups: np.ndarray | None) -> list[Fold]:
    """Return the folds that `cv`, a splitter or an iterable of (train, test), makes of `len(y)` rows."""
    if isinstance(cv, splitters.PredefinedSplit) and len(cv.test_fold) != len(y):
        raise ValueError(f"cv.test_fold has {len(cv.test_fold):,} entries, but X has {len(y):,} rows.")
    with warnings.catch_warnings():  # `_check_groups` tests the folds themselves.
        warnings.filterwarnings("ignore", "The groups parameter is ignored")
        pairs = list(splitters.check_cv(cv).split(np.zeros((len(y), 1)), y, groups))
    indices = np.arange(len(y))
    try:
        folds = [[indices[np.asarray(subset)] if len(subset) else indices[:0] for subset in pair] for pair in pairs]
    except IndexError as error:
        raise ValueError(f"cv must give boolean masks or integer row indices below {len(y):,} ({error}).") from None
    # Sorted, so that "the earlier row" in a tie means the same in a fold as in the final model.
    return [Fold(np.sort(train), test) for train, test in folds]


def _check_groups(folds: list[Fold], groups: np.ndarray | None) -> list[Fold]:
    """Return `folds`, or raise ValueError if one predicts a row from its own group."""
    if groups is None:
        return folds
    for fold in folds:
        train_groups = groups[fold.train]
        if fold.test is None:
            splits_group = len(np.unique(train_groups)) < len(train_groups)
        else:
            splits_group = bool(np.isin(groups[fold.test], train_groups).any())
        if splits_group:
            raise ValueError(
                "cv puts rows of the same group in a training set and its test set, which ignores `groups`. "
                "Set cv to a number of folds, or to a group splitter such as GroupKFold or LeaveOneGroupOut."
            )
    return folds


def encode_folds(folds: list[Fold], row_count: int) -> tuple[np.ndarray, bool]:
    """Return the `fold_indices` and `is_ordered` of a `TuningRecord`."""
    fold_indices = np.full(row_count, NOT_TESTED, np.int32)
    for index, fold in reversed(list(enumerate(folds))):
        fold_indices[fold.test_rows] = index
    return fold_indices, all((fold_indices[fold.train] < index).all() for index, fold in enumerate(folds))


def decode_folds(fold_indices: np.ndarray, is_ordered: bool) -> list[Fold]:
    """Return at most DEFAULT_FOLDS folds: the last if `is_ordered`, and otherwise unions of the encoded ones."""
    if not is_ordered:
        fold_indices = np.where(fold_indices == NOT_TESTED, NOT_TESTED, fold_indices % DEFAULT_FOLDS)
    folds = []
    for index in np.unique(fold_indices[fold_indices != NOT_TESTED])[-DEFAULT_FOLDS:]:
        train = np.flatnonzero(fold_indices < index if is_ordered else fold_indices != index)
        if len(train):
            folds.append(Fold(train, np.flatnonzero(fold_indices == index)))
    return folds


def limit_folds(folds: list[Fold], row_count: int) -> list[Fold]:
    """Return the shortest prefix of `folds` that has at least `row_count` test rows, or else all of `folds`."""
    return folds[: np.searchsorted(np.cumsum([len(fold.test_rows) for fold in folds]), row_count) + 1]


@dataclass(frozen=True)
class CrossValidationConfig:
    """`cv` is a number of folds, the fraction to hold out, "loo", a scikit-learn splitter, or None for the default."""

    cv: Any = None
    shuffle: bool = True
    seed: Any = 0
    groups: np.ndarray | None = None  # The group ID of each row. A group is never split.
    is_temporal: bool = False  # Whether `groups` holds times, and rows are predicted from earlier rows only.
    duplicate_ids: np.ndarray | None = None  # An ID for each row, shared with its duplicates.
    fixed_folds: list[Fold] | None = None  # The result of `split`, if it is already known.

    def select_rows(self, retained_rows: np.ndarray, row_count: int, target: Target) -> CrossValidationConfig:
        """Return this validation of `row_count` rows, restricted to `retained_rows`, whose target is `target`.

        A splitter that depends on row order runs on all the rows, so that excluding one moves no other to a new fold.
        """
        selected = replace(self, groups=None if self.groups is None else self.groups[retained_rows])
        if not self._has_splitter or self.is_shuffled:
            return selected
        if self.is_leave_one_out:
            _check_groups([Fold(retained_rows, None)], self.groups)
            return selected
        # Stratified splitters need a label for every row, so excluded rows get the most frequent one.
        y = np.full(row_count, target.apply_decision_rule(target.compute_prior()[None])[0])
        y[retained_rows] = target.values
        new_indices = np.full(row_count, -1)
        new_indices[retained_rows] = np.arange(len(retained_rows))
        folds = []
        for fold in _run_splitter(self.cv, y, self.groups):
            train, test = new_indices[fold.train], new_indices[fold.test_rows]
            if (train >= 0).any() and (test >= 0).any():
                folds.append(Fold(train[train >= 0], test[test >= 0]))
        if not folds:
            raise ValueError("cv gives no fold with both a training row and a test row that have a target and weight.")
        return replace(selected, fixed_folds=_check_groups(folds, selected.groups))

    def with_duplicate_groups(self, dataset: Dataset, target: Target) -> CrossValidationConfig:
        """Return a copy whose shuffled folds keep duplicate rows together, to prevent target leakage."""
        if not self.is_shuffled or (duplicates := find_excess_duplicates(dataset, target)) is None:
            return self
        count_text = format_count(len(dataset) - len(duplicates.sizes), "row")
        if dataset.has_id_column:
            log_warning(
                f"{count_text} differ from other rows only in an ID or a name, so they are taken for separate cases. "
                "If they are duplicates, remove them, or the expected error is too low."
            )
            return self
        log_warning(
            f"{count_text} look like copies of other rows, so the expected error is measured with each row's "
            "duplicates held out too. If such rows also recur in new data, it is too high."
        )
        return replace(self, duplicate_ids=duplicates.group_ids)

    def with_times(self, times: np.ndarray) -> CrossValidationConfig:
        """Return a copy that predicts each row only from rows with earlier `times`."""
        if self.groups is not None or self._has_splitter:
            raise ValueError("Groups and splitters would ignore the times. Use either those or `time`.")
        return replace(self, groups=times, is_temporal=True)

    @property
    def _has_splitter(self) -> bool:
        return self.cv is not None and not isinstance(self.cv, Integral | float | str)

    @property
    def is_shuffled(self) -> bool:
        """Whether the folds are random samples of independent rows, so that any subset of them is representative."""
        if self.groups is not None:
            return False
        if not self._has_splitter:
            return self.shuffle
        is_shuffled_k_fold = isinstance(self.cv, splitters.KFold | splitters.StratifiedKFold) and self.cv.shuffle
        return is_shuffled_k_fold or isinstance(self.cv, splitters.ShuffleSplit | splitters.StratifiedShuffleSplit)

    @property
    def is_default(self) -> bool:
        return self.cv is None and self.is_shuffled

    @property
    def can_split_subsets(self) -> bool:
        """Whether `cv` can split a subset of the rows. False if its folds are fixed lists of indices."""
        return not isinstance(self.cv, splitters.PredefinedSplit | Iterable)

    def draw_seed(self) -> int:
        """Return an integer seed drawn from `seed`."""
        return int(check_random_state(self.seed).randint(2**31 - 1))

    def split_in_half(self, rows: np.ndarray) -> np.ndarray:
        """Return a mask of a random half of `rows`. Groups and duplicates are not split."""
        return np.asarray(assign_folds(rows if self._group_ids is None else self._group_ids[rows], 2) == 0)

    @property
    def _group_ids(self) -> np.ndarray | None:
        return self.duplicate_ids if self.groups is None else self.groups

    def get_bootstrap_groups(self, rows: np.ndarray) -> np.ndarray | None:
        """Return the bootstrap group of each of `rows`, or None if their errors are independent."""
        if self._group_ids is None:
            return None
        ids = self._group_ids[rows]
        return np.searchsorted(np.sort(ids), ids) * BOOTSTRAP_TIME_BLOCKS // len(rows) if self.is_temporal else ids

    @property
    def period_count(self) -> int:
        """The number of time periods in the calibration set."""
        return TEMPORAL_FOLDS if self.is_temporal else 1

    def create_subset_config(self, rows: np.ndarray) -> CrossValidationConfig:
        """Return this validation for the indices `rows`. `cv` reverts to the default if they are too few for it."""
        groups, duplicate_ids = (None if ids is None else ids[rows] for ids in (self.groups, self.duplicate_ids))
        group_count = len(rows) if self._group_ids is None else len(np.unique(self._group_ids[rows])) - self.is_temporal
        cv = None if isinstance(self.cv, int) and self.cv > group_count else self.cv
        return replace(self, cv=cv, groups=groups, duplicate_ids=duplicate_ids, fixed_folds=None)

    @property
    def is_leave_one_out(self) -> bool:
        return isinstance(self.cv, splitters.LeaveOneOut) or (isinstance(self.cv, str) and self.cv == LEAVE_ONE_OUT)

    def split(self, target: Target) -> list[Fold]:
        """Return the folds of the rows of `target`."""
        if self.fixed_folds is not None:
            return list(self.fixed_folds)
        row_count = len(target.values)
        if row_count < 2:
            raise TooFewRowsError("Validation requires at least 2 rows; got 1 sample.")
        if isinstance(self.cv, float) and not 0 < self.cv < 1:
            raise ValueError(f"The hold-out must be a fraction between 0 and 1, not {self.cv}.")
        if self.groups is not None and not self._has_splitter:
            return self._split_groups(self.groups)
        if self.is_leave_one_out:
            return [Fold(np.arange(row_count), None)]
        if self.duplicate_ids is not None:
            return self._split_duplicates(self.duplicate_ids, target)
        if isinstance(self.cv, float):
            return [self._split_holdout(row_count)]
        if isinstance(self.cv, str):
            raise ValueError(f"cv must be a number of folds, a fraction, 'loo' or a splitter, not {self.cv!r}.")
        splitter = self.cv if self._has_splitter else self._create_k_fold(target)
        return _check_groups(_run_splitter(splitter, target.values, self.groups), self.groups)

    def _split_duplicates(self, duplicate_ids: np.ndarray, target: Target) -> list[Fold]:
        """Split the first row of each of `duplicate_ids`, and put its duplicates in the same fold."""
        _, first_rows, inverse = np.unique(duplicate_ids, return_index=True, return_inverse=True)
        folds = replace(self, duplicate_ids=None).create_subset_config(first_rows).split(target.take(first_rows))
        return [_expand_groups(inverse, fold.train, fold.test_rows) for fold in folds]

    def _split_groups(self, groups: np.ndarray) -> list[Fold]:
        unique_groups, inverse, sizes = np.unique(groups, return_inverse=True, return_counts=True)
        group_count, unit = len(unique_groups), "distinct times" if self.is_temporal else "groups"
        if isinstance(self.cv, str):
            raise ValueError("Leave-one-out would ignore the groups or times. Use a number of folds.")
        if isinstance(self.cv, float):
            order = (
                np.arange(group_count)[::-1]
                if self.is_temporal
                else check_random_state(self.seed).permutation(group_count)
            )
            is_test = np.isin(inverse, order[: np.searchsorted(np.cumsum(sizes[order]), self.cv * len(groups)) + 1])
            if is_test.all():
                raise TooFewRowsError(
                    f"A hold-out of {self.cv} takes all {group_count} {unit}. Use a smaller fraction."
                )
            return [Fold(np.flatnonzero(~is_test), np.flatnonzero(is_test))]
        fold_count = min(DEFAULT_FOLDS, group_count - self.is_temporal) if self.cv is None else int(self.cv)
        if not 2 <= fold_count <= group_count - self.is_temporal:
            raise TooFewRowsError(
                f"{group_count} {unit} cannot make {max(fold_count, 2) if self.cv is None else fold_count} folds."
            )
        if not self.is_temporal:
            return [Fold(*pair) for pair in splitters.GroupKFold(fold_count).split(groups, groups=groups)]
        if self.cv is None:
            return _build_temporal_folds(inverse, sizes)
        return [_expand_groups(inverse, *pair) for pair in splitters.TimeSeriesSplit(fold_count).split(unique_groups)]

    def _split_holdout(self, row_count: int) -> Fold:
        test_count = round(self.cv * row_count)
        if not 0 < test_count < row_count:
            raise TooFewRowsError(
                f"A hold-out of {self.cv} takes {test_count} of the {row_count} rows. Use another fraction."
            )
        order = check_random_state(self.seed).permutation(row_count) if self.shuffle else np.arange(row_count)
        return Fold(np.sort(order[test_count:]), order[:test_count])

    def _create_k_fold(self, target: Target) -> Any:
        row_count = len(target.values)
        fold_count = min(DEFAULT_FOLDS, row_count) if self.cv is None else int(self.cv)
        if fold_count < 2:
            raise ValueError(f"The number of folds must be 2 or more, not {fold_count}.")
        if fold_count > row_count:
            raise TooFewRowsError(f"{row_count} rows cannot make {fold_count} folds. Use fewer folds.")
        if not self.shuffle:
            return splitters.KFold(fold_count)
        stratify = target.classes is not None and np.unique(target.values, return_counts=True)[1].min() >= fold_count
        splitter_class = splitters.StratifiedKFold if stratify else splitters.KFold
        return splitter_class(fold_count, shuffle=True, random_state=self.seed)
