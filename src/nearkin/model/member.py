"""One ensemble member: a metric space, the training rows as points in it, and its neighbor weightings."""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from numbers import Integral
from typing import Any, NamedTuple

import numpy as np

from nearkin._sampling import sample_indices
from nearkin.metric_learning import EMBEDDINGS, Embedding, LearningSettings
from nearkin.neighbors.aggregation import (
    LOCAL_DISPERSION,
    GroupTargetSums,
    WeightingMixture,
    aggregate_mixture,
    sum_targets_by_group,
)
from nearkin.neighbors.neighborhoods import Neighborhoods, map_neighborhoods
from nearkin.neighbors.source import TIE_POLICIES, NeighborSource
from nearkin.neighbors.weights import WEIGHTINGS, Weighting
from nearkin.preprocessing.column_types.base import DatasetStatistics, TargetEncodingContext
from nearkin.preprocessing.column_types.datetime import CyclicalDateEncoder
from nearkin.preprocessing.dataset import Dataset
from nearkin.preprocessing.encoder import METRIC_POWERS, Encoder, Points, fit_encoder
from nearkin.preprocessing.scaling import SCALES
from nearkin.preprocessing.target import Target
from nearkin.runtime.parallel import BLOCK_ELEMENTS, resolve_thread_count, run_blocks
from nearkin.search.factory import LAZY_ENGINE

# Rows that an embedding is learned from. More improve it slightly and slow the fit.
MAX_EMBEDDING_ROWS = 50_000

# Rows that are encoded at once. A block has a fixed cost per column, so smaller blocks would make the time quadratic in
# the column count.
MIN_BLOCK_ROWS = 256

# New rows, or the indices of training rows to predict by leave-one-out.
Queries = Dataset | np.ndarray

# Reduces the outputs of a batch of queries, given the indices of that batch among all queries.
OutputReducer = Callable[[np.ndarray, np.ndarray], np.ndarray]


@dataclass(frozen=True, kw_only=True)
class MetricSpaceConfig:
    """The settings that determine a query's neighbors."""

    metric: str
    scale: str
    ties: str
    learned: str = "none"  # The key in `EMBEDDINGS` of the embedding to learn.
    date_encoder: CyclicalDateEncoder = field(default_factory=CyclicalDateEncoder)
    compact: bool = False  # As for `fit_encoder`.

    def __post_init__(self) -> None:
        check_choice("metric", self.metric, METRIC_POWERS)
        check_choice("scale", self.scale, SCALES)
        check_choice("ties", self.ties, TIE_POLICIES)
        check_choice("learned", self.learned, ("none", *EMBEDDINGS))

    def get_named_choices(self) -> dict[str, Any]:
        """Return the settings that are strings, under their keys in model files and in `chosen_`."""
        return {"metric": self.metric, "scale": self.scale, "ties": self.ties, "learned": self.learned}

    def fit_encoder(
        self,
        dataset: Dataset,
        statistics: DatasetStatistics | None = None,
        supervision: TargetEncodingContext | None = None,
    ) -> Encoder:
        """Fit an encoder with these settings on `dataset`. The other parameters are those of `fit_encoder`."""
        encoder = fit_encoder(
            dataset, self.scale, self.metric, statistics=statistics, supervision=supervision, compact=self.compact
        )
        return encoder.with_date_encoder(self.date_encoder, dataset)


class CandidateConfig(NamedTuple):
    """One k-NN predictor, or *candidate*: a metric space, a value of k and a weighting."""

    space: MetricSpaceConfig
    weighting: Weighting

    @property
    def k(self) -> int:
        return self.weighting.k

    @property
    def description(self) -> str:
        space = self.space
        scaling = f"{space.scale} scale" if space.learned == "none" else EMBEDDINGS[space.learned].description
        dates = ", ".join(space.date_encoder.cycle_names + ["no trend"] * bool(space.date_encoder.no_trend_columns))
        return f"k = {self.k}, {space.metric} metric, {scaling}, {self.weighting.name} weights{dates and f'; {dates}'}"

    def to_dict(self) -> dict[str, Any]:
        """Return the settings by key, with `cycles` and `trend` only if dates are not encoded as plain day counts."""
        settings = {"k": self.k, "weights": self.weighting.name, **self.space.get_named_choices()}
        if (calendar := self.space.date_encoder) != CyclicalDateEncoder():
            settings |= {"cycles": calendar.cycle_names, "trend": not calendar.no_trend_columns}
        return settings


def check_weighting(k: Any, name: Any) -> Weighting:
    """Return the weighting `name` of `k` neighbors, or raise ValueError."""
    return Weighting(check_positive_int("k", k), check_choice("weights", name, WEIGHTINGS))


def check_positive_int(name: str, value: Any) -> int:
    """Return `value` as a positive int, or raise ValueError for the parameter `name`."""
    if isinstance(value, bool) or not isinstance(value, int | Integral) or int(value) < 1:
        raise ValueError(f"{name} must be a whole number of 1 or more, not {value!r}.")
    return int(value)


def check_choice(name: str, value: Any, choices: Collection[str]) -> str:
    """Return `value` if it is one of `choices`, or raise ValueError for the parameter `name`."""
    if not isinstance(value, str) or value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(choices)}, not {value!r}.")
    return value


@dataclass(frozen=True, eq=False, kw_only=True)
class EnsembleMember:
    """The candidates of an ensemble that share a metric space, and therefore one search."""

    dataset: Dataset
    target: Target
    space: MetricSpaceConfig
    ensemble_weights: WeightingMixture  # Each weighting's fraction of the whole model's output.
    embedding: Embedding | None = None
    n_jobs: int | None = None
    fixed_encoder: Encoder | None = None  # An encoder to use instead of fitting one on `dataset`.
    engine: str = LAZY_ENGINE
    # The embedded rows, if already computed. Clear it when `dataset`, the encoder or `embedding` changes.
    precomputed_points: np.ndarray | None = None

    @cached_property
    def encoder(self) -> Encoder:
        return self.fixed_encoder or self.space.fit_encoder(self.dataset)

    @cached_property
    def source(self) -> NeighborSource:
        """The neighbor source. Its duplicates are grouped eagerly, since `target_sums` depends on those groups."""
        points, space = self.precomputed_points, self.space
        if points is None:
            points = encode_training_rows(self.dataset, self.encoder, self.embedding, self.n_jobs)
        source = NeighborSource(
            points, space.ties, self.target.sample_weights, metric=space.metric, engine=self.engine, n_jobs=self.n_jobs
        )
        source.prepare_groups()
        return source

    @cached_property
    def target_sums(self) -> GroupTargetSums:
        """The sum of the targets in each group of identical rows."""
        return sum_targets_by_group(self.target, self.source.prepare_groups().groups)

    @property
    def k(self) -> int:
        """The largest k of any weighting."""
        return max(weighting.k for weighting in self.ensemble_weights)

    def learn_embedding(self, settings: LearningSettings, train: np.ndarray) -> EnsembleMember:
        """Return a copy with a fixed encoder and, if `space` names one, a learned embedding.

        `train` has the indices of this member's rows in the whole table, to which the splits in `settings` refer.
        """
        space = self.space
        if space.learned != "none":
            context = TargetEncodingContext(
                target=self.target,
                split_ids=settings.get_test_fold_ids(train),
                seed=settings.seed,
                deadline=settings.deadline,
                thread_count=resolve_thread_count(self.n_jobs),
                cache=settings.projections,
            )
            encoder = space.fit_encoder(self.dataset, supervision=context)
            rows = sample_indices(MAX_EMBEDDING_ROWS, len(self.dataset), settings.seed)
            points = encode_training_rows(self.dataset.take(rows), encoder, None, self.n_jobs)
            settings = settings.select_rows(train[rows])._replace(initial_weights=encoder.initial_weights)
            if embedding := EMBEDDINGS[space.learned].fit(points, self.target.take(rows), space.metric, settings):
                return replace(self, embedding=embedding, fixed_encoder=encoder, precomputed_points=None)
        return replace(self, embedding=None, fixed_encoder=self.encoder, precomputed_points=None)

    def replace_rows(self, dataset: Dataset, target: Target) -> EnsembleMember:
        """Return a copy on `dataset` and `target`, with k clipped. It refits its encoder unless it has an embedding."""
        return replace(
            self,
            dataset=dataset,
            target=target,
            ensemble_weights=_clip_k(self.ensemble_weights, len(dataset)),
            fixed_encoder=self.encoder if self.embedding else None,
            precomputed_points=None,
        )

    def select_rows(self, indices: np.ndarray, dataset: Dataset, target: Target) -> EnsembleMember:
        """Return a copy with only the rows at `indices`, which are `dataset` and `target`. Their points are reused."""
        points = self.source.get_rows()[indices]
        return replace(self, dataset=dataset, target=target, fixed_encoder=self.encoder, precomputed_points=points)

    def drop_rows(self) -> EnsembleMember:
        """Return a copy with only the settings and learned state, which are small. `replace_rows` restores rows."""
        no_indices = np.arange(0)
        return replace(
            self.replace_rows(self.dataset.take(no_indices), self.target.take(no_indices)),
            ensemble_weights=self.ensemble_weights,
        )

    def encode_queries(self, queries: Dataset) -> Points:
        """Encode and embed `queries`."""
        return _apply_embedding(self.encoder.encode(queries), self.embedding)

    def iter_neighborhoods(self, queries: Queries, k: int) -> Iterator[Neighborhoods]:
        """Yield the `k` nearest neighbors of `queries`, in batches."""
        if isinstance(queries, np.ndarray):
            return self.source.find_neighborhoods(queries, k)
        points = self.encode_queries(queries)
        return (batch.add_offsets(points) for batch in self.source.find_neighborhoods(points.coordinates, k))

    def predict_outputs(
        self, queries: Queries, mixtures: Sequence[WeightingMixture], reduce: OutputReducer = lambda outputs, _: outputs
    ) -> list[np.ndarray]:
        """Return the outputs for `queries` under each of `mixtures`, from one search. `reduce` maps each batch."""
        max_k, target_sums = len(self.dataset) - isinstance(queries, np.ndarray), self.target_sums
        mixtures = [_clip_k(mixture, max_k) for mixture in mixtures]

        def predict_batch(batch: Neighborhoods) -> list[np.ndarray]:
            return [reduce(aggregate_mixture(batch, mixture, target_sums), batch.query_indices) for mixture in mixtures]

        batches = self.iter_neighborhoods(queries, max(k for mixture in mixtures for k, _ in mixture))
        return map_neighborhoods(predict_batch, batches, self.target.output_count, self.n_jobs)

    def predict_with_dispersions(self, queries: Queries) -> np.ndarray:
        """Return this member's term of the outputs and local dispersions, with shape (2, queries, outputs)."""
        dispersion_mixture = {LOCAL_DISPERSION: sum(self.ensemble_weights.values())}
        return np.array(self.predict_outputs(queries, [self.ensemble_weights, dispersion_mixture]))


def _clip_k(mixture: WeightingMixture, max_k: int) -> WeightingMixture:
    """Return `mixture` with each k at most `max_k`. Weightings that become equal are merged."""
    clipped: dict[Weighting, float] = defaultdict(float)
    for (k, name), weight in mixture.items():
        clipped[Weighting(min(k, max_k), name)] += weight
    return clipped


def encode_training_rows(
    dataset: Dataset, encoder: Encoder, embedding: Embedding | None, n_jobs: int | None
) -> np.ndarray:
    """Apply `encoder` and `embedding` to the training rows `dataset`, on `n_jobs` threads."""
    points = np.empty((len(dataset), (embedding or encoder).coordinate_count))

    def process_block(start: int, stop: int) -> None:
        points[start:stop] = _apply_embedding(encoder.encode(dataset.take(slice(start, stop))), embedding).coordinates

    run_blocks(
        process_block, len(points), max(BLOCK_ELEMENTS // points.shape[1], MIN_BLOCK_ROWS), resolve_thread_count(n_jobs)
    )
    return points


def _apply_embedding(points: Points, embedding: Embedding | None) -> Points:
    return points if embedding is None else Points(embedding.transform(points.coordinates))
