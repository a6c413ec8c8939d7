"""The hyperparameter candidates."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from itertools import product
from typing import Any

from nearkin.metric_learning.gradient_boosting import BoostedScores
from nearkin.model.member import CandidateConfig, MetricSpaceConfig, check_positive_int, check_weighting
from nearkin.neighbors.weights import LOCAL_FITS, Weighting
from nearkin.preprocessing.column_types.datetime import CyclicalDateEncoder
from nearkin.preprocessing.target import Target

# The error changes slowly at large k, so the steps grow. A larger maximum k slows every search.
PLAIN_K_VALUES = (*range(1, 11), 12, 15, 20, 25, 30, 40, 50)
PLAIN_METRICS = ("euclidean", "manhattan")
PLAIN_SCALES = ("standard", "minmax", "robust")
PLAIN_WEIGHTINGS = ("uniform", "distance")

# An ensemble interpolates between values of k, so this grid can be coarse. The other kernels are rarely selected.
ENSEMBLE_K_VALUES = (1, 2, 3, 5, 8, 12, 20, 32, 56)
ENSEMBLE_WEIGHTINGS = ("uniform", "inverse-square", "exponential", "linear", "damped-linear")

# A noisy target or a rare class needs a larger k. That slows the search, so only learned metrics try these.
LARGE_K_VALUES = {"map": (100,), "columns": (100, 200), "boosted": (100, 200)}

# A large k is a candidate only if there are this many training rows per neighbor.
MIN_ROWS_PER_NEIGHBOR = 3

# A local linear fit needs more neighbors than a weighted mean, so by default it is a candidate only from this k.
MIN_LOCAL_FIT_K = 20

# Above this k, a local linear fit needs no damping.
MAX_DAMPED_K = 56

# (scale, metric, learned), most useful first. "columns" replaces "boosted" if boosting does not support the target.
ENSEMBLE_SPACES = [
    ("standard", "manhattan", "none"),
    ("standard", "manhattan", "boosted"),
    ("standard", "manhattan", "map"),
]

# With more columns, as in images and embeddings, no single column matters and metric learning is expensive.
MAX_METRIC_LEARNING_COLUMNS = 256
HIGH_DIMENSION_SPACES = [("standard", "euclidean", "none"), ("none", "euclidean", "none"), ("none", "cosine", "none")]


@dataclass(frozen=True, kw_only=True)
class SearchSpace:
    """The user's constraints. Each of the first four fields is one value, several values, or None for the defaults."""

    k: Any = None
    metric: Any = None
    scale: Any = None
    weightings: Any = None
    ties: str = "fair"
    plain: bool = False

    def build_candidates(
        self, column_count: int, date_encoder: CyclicalDateEncoder | None = None, target: Target | None = None
    ) -> list[CandidateConfig]:
        """Return all candidates. Without `target`, none uses gradient boosting or `LARGE_K_VALUES`."""
        use_boosting = target is not None and BoostedScores.supports_target(target)
        spaces = _add_date_encoders(
            self._build_spaces(column_count, use_boosting), date_encoder or CyclicalDateEncoder()
        )
        return [
            CandidateConfig(space, weighting)
            for space in spaces
            for weighting in self._build_weightings(space, 0 if target is None else len(target.values))
        ]

    def _build_weightings(self, space: MetricSpaceConfig, row_count: int) -> list[Weighting]:
        large_k_values = (k for k in LARGE_K_VALUES.get(space.learned, ()) if k * MIN_ROWS_PER_NEIGHBOR <= row_count)
        default_k_values = PLAIN_K_VALUES if self.plain else (*ENSEMBLE_K_VALUES, *large_k_values)
        k_values = sorted(check_positive_int("k", k) for k in _resolve_values("k", self.k, default_k_values))
        names = _resolve_values("weights", self.weightings, PLAIN_WEIGHTINGS if self.plain else ENSEMBLE_WEIGHTINGS)
        weightings = [check_weighting(k, name) for name, k in product(names, k_values)]
        return [
            weighting for weighting in weightings if self.weightings is not None or _is_default_weighting(weighting)
        ]

    def _build_spaces(self, column_count: int, use_boosting: bool) -> list[MetricSpaceConfig]:
        if self.plain:
            defaults = [(scale, metric, "none") for scale in PLAIN_SCALES for metric in PLAIN_METRICS]
        else:
            defaults = HIGH_DIMENSION_SPACES if column_count > MAX_METRIC_LEARNING_COLUMNS else ENSEMBLE_SPACES
        if not use_boosting:
            defaults = [(scale, metric, learned.replace("boosted", "columns")) for scale, metric, learned in defaults]
        spaces = [
            MetricSpaceConfig(
                metric=metric,
                scale=scale,
                ties=self.ties,
                learned="none" if metric == "cosine" else learned,
                compact=not self.plain,
            )
            for default_scale, default_metric, learned in defaults
            for scale in _resolve_values("scale", self.scale, (default_scale,))
            for metric in _resolve_values("metric", self.metric, (default_metric,))
        ]
        return list(dict.fromkeys(spaces))


def _is_default_weighting(weighting: Weighting) -> bool:
    k, name = weighting
    return (name not in LOCAL_FITS or k >= MIN_LOCAL_FIT_K) and (name != "damped-linear" or k <= MAX_DAMPED_K)


def _add_date_encoders(spaces: list[MetricSpaceConfig], encoder: CyclicalDateEncoder) -> list[MetricSpaceConfig]:
    """Return `spaces` with the cycles of `encoder`, and the first space also with plain day counts.

    An `encoder` that drops a trend is for forecasting. In that case, return a few spaces with and without the trend.
    """
    if not encoder.no_trend_columns:
        pairs = [*((space, encoder) for space in spaces), (spaces[0], CyclicalDateEncoder())]
    else:
        # A learned embedding is constant beyond the last date, so a local fit extrapolates a trend only without one.
        learned, with_trend = (
            [space for space in spaces if space.learned != "none"] or spaces,
            CyclicalDateEncoder(encoder.cycles),
        )
        pairs = [(spaces[0], with_trend), (learned[0], encoder), (learned[0], with_trend), (learned[-1], encoder)]
    return list(dict.fromkeys(replace(space, date_encoder=date_encoder) for space, date_encoder in pairs))


def _resolve_values(name: str, value: Any, default: tuple[Any, ...]) -> tuple[Any, ...]:
    """Return the distinct candidates in `value`, the argument called `name`, or `default` if it is None."""
    if value is None:
        return default
    values = tuple(dict.fromkeys(value)) if isinstance(value, Iterable) and not isinstance(value, str) else (value,)
    if not values:
        raise ValueError(f"{name} has no values. Pass at least one.")
    return values
