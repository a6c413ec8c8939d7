"""Train scikit-learn's gradient boosting, and convert its trees to plain arrays. Only fitting imports this module."""

import time
from functools import cache

import numpy as np
from sklearn.ensemble import HistGradientBoostingClassifier, HistGradientBoostingRegressor
from threadpoolctl import ThreadpoolController

from nearkin.metric_learning.base import LearningSettings
from nearkin.metric_learning.trees import MAX_DEPTH, TreeEnsemble
from nearkin.preprocessing.target import Target
from nearkin.runtime.parallel import raise_if_cancelled

# A lower learning rate with more rounds is slightly more accurate, and proportionally slower.
LEARNING_RATE, MAX_ROUNDS, EARLY_STOPPING_ROUNDS = 0.1, 300, 12

# Leaves per tree: this factor times sqrt(row count), clipped to the range. More fit deeper interactions, and noise.
LEAVES_PER_SQRT_ROWS, LEAF_COUNT_RANGE = 0.3, (4, 40)

# Histogram bins per coordinate.
MAX_BINS = 255

# The logit of a class that is absent from the booster's training rows.
UNSEEN_CLASS_LOGIT = -20.0


def train_booster(
    points: np.ndarray, target: Target, is_held_out: np.ndarray, settings: LearningSettings
) -> tuple[np.ndarray, list[TreeEnsemble]]:
    """Return each output's base score and the trees to add to it. Rows in `is_held_out` decide early stopping."""
    train, is_classification = np.flatnonzero(~is_held_out), target.classes is not None
    y, weights = target.values, target.sample_weights
    test = np.flatnonzero(is_held_out & np.isin(y, y[train]) if is_classification else is_held_out)
    if not len(test) or not len(train) or not np.ptp(y[train]):
        return np.zeros(target.output_count), []
    booster = (HistGradientBoostingClassifier if is_classification else HistGradientBoostingRegressor)(
        learning_rate=LEARNING_RATE / np.sqrt(settings.iteration_fraction),
        max_iter=int(MAX_ROUNDS * settings.iteration_fraction),
        max_leaf_nodes=int(np.clip(LEAVES_PER_SQRT_ROWS * np.sqrt(len(train)), *LEAF_COUNT_RANGE)),
        max_depth=MAX_DEPTH,
        max_bins=MAX_BINS,
        min_samples_leaf=6,
        l2_regularization=0.3,
        max_features=0.3,
        early_stopping=True,
        n_iter_no_change=int(EARLY_STOPPING_ROUNDS * np.sqrt(settings.iteration_fraction)),
        tol=1e-6,
        random_state=settings.seed % 2**32,
    )

    def should_stop(scores: list[float]) -> bool:
        """Add cancellation and the deadline to the early stopping test, which runs after each round."""
        raise_if_cancelled()
        return time.monotonic() > settings.deadline or type(booster)._should_stop(booster, scores)

    booster._should_stop = should_stop
    train_weights, test_weights = (
        None if weights is None else weights[indices] / weights.mean() for indices in (train, test)
    )
    with _get_openmp_controller().limit(limits=1):  # Other embeddings are being fitted on the other cores.
        booster.fit(
            points[train] if weights is None else _bin_by_quantiles(points[train]),
            y[train],
            train_weights,
            X_val=points[test],
            y_val=y[test],
            sample_weight_val=test_weights,
        )
    train_classes = booster.classes_ if is_classification else np.zeros(1, np.int64)
    outputs = train_classes[-booster.n_trees_per_iteration_ :]  # With two classes, only the second has trees.
    base_scores = np.full(target.output_count, UNSEEN_CLASS_LOGIT)
    base_scores[train_classes] = 0.0
    base_scores[outputs] = booster._baseline_prediction.ravel()
    rounds = booster._predictors[: np.argmax(booster.validation_score_) + EARLY_STOPPING_ROUNDS // 4]
    return base_scores, [
        _convert_tree(tree.nodes, output) for trees in rounds for tree, output in zip(trees, outputs, strict=True)
    ]


def _bin_by_quantiles(points: np.ndarray) -> np.ndarray:
    """Round each value to the nearest of MAX_BINS quantiles. The booster's own weighted binning is ten times slower."""
    binned = points.copy()
    for column in binned.T:
        if len(np.unique(sorted_values := np.sort(column))) > MAX_BINS:
            quantiles = np.unique(sorted_values[np.linspace(0, len(column) - 1, MAX_BINS).astype(int)])
            column[:] = quantiles[np.searchsorted((quantiles[:-1] + quantiles[1:]) / 2, column)]
    return binned


def _round_up_to_float32(thresholds: np.ndarray) -> np.ndarray:
    """Round `thresholds` up, so that rows equal to one still go left. It may be a frequent value, such as income 0."""
    rounded = thresholds.clip(-1e38, 1e38).astype(np.float32)
    return np.where(rounded < thresholds, np.nextafter(rounded, np.float32(np.inf)), rounded)


def _convert_tree(nodes: np.ndarray, output: int) -> TreeEnsemble:
    """Convert scikit-learn's record array `nodes` to a single tree that adds to column `output`."""
    is_leaf = nodes["is_leaf"] > 0
    return TreeEnsemble(
        roots=np.array([0]),
        depths=np.array([nodes["depth"].max()]),
        outputs=np.array([output]),
        coordinates=np.where(is_leaf, 0, nodes["feature_idx"]),
        values=np.where(is_leaf, nodes["value"], _round_up_to_float32(nodes["num_threshold"])),
        children=np.where(is_leaf, np.arange(len(nodes)), [nodes["left"], nodes["right"]]).T.ravel(),
    )


@cache
def _get_openmp_controller() -> ThreadpoolController:
    return ThreadpoolController().select(internal_api="openmp")
