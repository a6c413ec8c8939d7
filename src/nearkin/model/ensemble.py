"""A fitted model as plain data: the training rows, and for each scenario an ensemble whose row weights add up."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, wraps
from typing import Any, NamedTuple, cast

import numpy as np

from nearkin._sampling import sample_indices
from nearkin.model.conformal import CalibrationSet, ConformalConfig
from nearkin.model.member import CandidateConfig, EnsembleMember, Queries
from nearkin.model.metadata import RowMetadata, TuningRecord
from nearkin.model.scenarios import Scenario, assign_scenarios
from nearkin.neighbors.table_index import TableIndex
from nearkin.preprocessing.dataset import Dataset
from nearkin.preprocessing.encoder import Encoder, Points
from nearkin.preprocessing.target import Target
from nearkin.runtime.parallel import map_in_threads, resolve_thread_count
from nearkin.search import Index

# Coordinates and outputs in one batch of queries. More make the search more efficient; each costs 8 bytes.
MAX_BATCH_VALUES = 1 << 22


class NoveltyReference(NamedTuple):
    """The statistics of the training rows that novelty detection compares queries with."""

    encoder: Encoder
    quantiles: np.ndarray  # Of the distances between training rows: with the time trend, then optionally without.
    ranges: np.ndarray  # Shape (2, columns): the minima and the maxima.


class Cache(dict[Any, Any]):
    """Values derived from its owner. Pickles and copies are empty, since every value can be computed again."""

    def __reduce__(self) -> tuple[Any, ...]:
        return Cache, ()


@dataclass(frozen=True, eq=False, kw_only=True)
class Model:
    """The training rows, and an ensemble and calibration set for each validation scenario."""

    dataset: Dataset
    target: Target
    scenarios: tuple[Scenario, ...]  # The first is the default, which has no conditions.
    # The validation error by k, with other settings as selected.
    errors_by_k: dict[int, float] = field(default_factory=dict)
    prior_smoothing: float = 0.0  # The weight of the prior in every output, so that no class has probability 0.
    scoring: str | None = None  # The name of the scorer of `errors_by_k`.
    explicit_row_metadata: RowMetadata | None = None  # None numbers the rows from 0.
    class_factors: Mapping[Any, float] = field(default_factory=dict)  # Already multiplied into the target's weights.
    scored_class: str | None = None  # The class that `errors_by_k` scores, or None for all classes.
    conformal_config: ConformalConfig = field(default_factory=ConformalConfig)
    tuning_record: TuningRecord | None = None
    # From the file of a large model. Clear it when `dataset` changes.
    novelty_reference: NoveltyReference | None = None
    # Set by `remove_rows`, and cleared in `model_selection/refit.py`. Until then, the model must not be used for:
    needs_learning: bool = False  # any query;
    needs_validation: bool = False  # `calibration_set` or `errors_by_k`, which still depend on the removed rows.
    cache: Cache = field(default_factory=Cache, init=False, repr=False)  # For `cache_per_model`. `replace` resets it.

    @property
    def statistics_model(self) -> Model:
        """The model whose rows describe the training distribution. A subset of a sharded model overrides it."""
        return self

    @property
    def members(self) -> tuple[EnsembleMember, ...]:
        """The members of the default scenario."""
        return self.scenarios[0].members

    @property
    def calibration_set(self) -> CalibrationSet | None:
        """The calibration set of the default scenario, or None if nothing was tuned."""
        return self.scenarios[0].calibration_set

    @property
    def all_members(self) -> tuple[EnsembleMember, ...]:
        return tuple(member for scenario in self.scenarios for member in scenario.members)

    def replace_members(self, members: Iterable[EnsembleMember], **fields: Any) -> Model:
        """Return a copy with `fields` replaced, and with `members` in the default scenario."""
        default = replace(self.scenarios[0], members=tuple(members))
        return replace(self, scenarios=(default, *self.scenarios[1:]), **fields)

    def replace_calibration_set(self, calibration: CalibrationSet | None) -> Model:
        """Return a copy with `calibration` as the calibration set of the default scenario."""
        return replace(self, scenarios=(replace(self.scenarios[0], calibration_set=calibration), *self.scenarios[1:]))

    def map_members(self, transform: Callable[[EnsembleMember], EnsembleMember], **fields: Any) -> Model:
        """Return a copy with `fields` replaced, and with `transform` applied to the members of every scenario."""
        scenarios = (replace(scenario, members=tuple(map(transform, scenario.members))) for scenario in self.scenarios)
        return replace(self, scenarios=tuple(scenarios), **fields)

    def select_scenario(self, index: int) -> Model:
        """Return a model whose default scenario is `scenarios[index]`."""
        return self._scenario_models[index - 1] if index else self

    @cached_property
    def _scenario_models(self) -> list[Model]:
        return [self._create_scenario_model(index) for index in range(1, len(self.scenarios))]

    def _create_scenario_model(self, index: int) -> Model:
        return replace(self, scenarios=(replace(self.scenarios[index], conditions=()),))

    def group_by_scenario(self, queries: Dataset) -> list[tuple[int, np.ndarray]]:
        """Return the index of each scenario that some of `queries` are routed to, with the indices of those queries."""
        scenario_indices = assign_scenarios(self.scenarios, queries)
        used_indices = np.flatnonzero(np.bincount(scenario_indices)).tolist() or [0]
        return [(index, np.flatnonzero(scenario_indices == index)) for index in used_indices]

    def route_queries(self, queries: Dataset, predict: Callable[[Model, Dataset], np.ndarray]) -> np.ndarray:
        """Call `predict` with each scenario's model and queries, and return the output rows in query order."""
        if len(self.scenarios) == 1:
            return predict(self, queries)
        groups = self.group_by_scenario(queries)
        outputs = np.concatenate([predict(self.select_scenario(index), queries.take(rows)) for index, rows in groups])
        return outputs[np.argsort(np.concatenate([rows for _, rows in groups]))]

    def build_indexes(self, engine: str) -> Model:
        """Return a copy whose indexes are built with `engine` now, instead of at the first query."""
        model = self.map_members(lambda member: replace(member, engine=engine))
        map_in_threads(
            lambda member: member.target_sums, model.all_members, resolve_thread_count(self.members[0].n_jobs)
        )
        return model

    @cached_property
    def row_metadata(self) -> RowMetadata:
        return self.explicit_row_metadata or RowMetadata(np.arange(len(self.dataset)), len(self.dataset))

    @property
    def has_held_out_rows(self) -> bool:
        """Whether `get_calibration` uses rows that influenced no selection. Tuning on very few rows holds none out."""
        return self.calibration_set is not None or (not self.errors_by_k and len(self.dataset) > 1)

    def build_submodel(self, indices: np.ndarray, members: Sequence[EnsembleMember]) -> Model:
        """Return a model with the settings and embeddings of `members`, and only the training rows at `indices`."""
        dataset, target = self.dataset.take(indices), self.target.take(indices)
        scenario = Scenario(tuple(member.replace_rows(dataset, target) for member in members))
        return Model(dataset=dataset, target=target, scenarios=(scenario,), prior_smoothing=self.prior_smoothing)

    def get_class_factors(self, target: Target) -> np.ndarray:
        """Return the factor on the row weights of each class of `target`. A new class gets 1."""
        return np.array([self.class_factors.get(label, 1) for label in np.asarray(target.classes).tolist()])

    @property
    def unbalanced_target(self) -> Target:
        """The target with its original sample weights, without the class factors."""
        target = self.target
        if not self.class_factors or target.sample_weights is None:
            return target
        return replace(target, sample_weights=target.sample_weights / self.get_class_factors(target)[target.values])

    def sample_row_indices(self, max_count: int) -> np.ndarray:
        """Return the indices of all rows or, if there are more than `max_count`, a sorted sample of that size."""
        return sample_indices(max_count, len(self.dataset))

    @property
    def weighted_candidates(self) -> list[tuple[CandidateConfig, float]]:
        """Every candidate of the default scenario with its ensemble weight, by descending weight."""
        candidates = [
            (CandidateConfig(member.space, weighting), weight)
            for member in self.members
            for weighting, weight in member.ensemble_weights.items()
        ]
        return sorted(candidates, key=lambda pair: -pair[1])

    def predict_outputs(self, queries: Dataset, reduce: Callable[[np.ndarray], np.ndarray] = np.asarray) -> np.ndarray:
        """Return the class probabilities or predicted value of each of `queries`. `reduce` maps each batch."""

        def predict_scenario(model: Model, scenario_queries: Dataset) -> np.ndarray:
            outputs = (
                model.sum_member_outputs(
                    [member.predict_outputs(batch, [member.ensemble_weights])[0] for member in model.members]
                )
                for batch in model.iter_batches(scenario_queries)
            )
            return np.concatenate([*map(reduce, outputs)])

        return self.route_queries(queries, predict_scenario)

    def predict_with_dispersions(self, queries: Queries) -> np.ndarray:
        """Return the batches of `iter_outputs_with_dispersions` as one array."""
        return np.concatenate(list(self.iter_outputs_with_dispersions(queries)), axis=1)

    def iter_outputs_with_dispersions(self, queries: Queries) -> Iterator[np.ndarray]:
        """Yield the outputs and local dispersions of each batch of `queries`, with shape (2, queries, outputs).

        Every query uses the default scenario.
        """
        if isinstance(queries, np.ndarray) and len(self.dataset) < 2:
            raise ValueError(f"Leave-one-out prediction requires at least 2 rows; the model has {len(self.dataset)}.")
        for batch in self.iter_batches(queries):
            yield self.sum_member_outputs(member.predict_with_dispersions(batch) for member in self.members)

    @cached_property
    def prior(self) -> np.ndarray:
        return self.target.compute_prior()

    @cached_property
    def first_row_by_class(self) -> np.ndarray:
        """The index of each class's first row, or 0 for a class with no row."""
        first_rows = np.zeros(self.target.output_count, np.int64)
        class_indices, row_indices = np.unique(self.target.values, return_index=True)
        first_rows[class_indices] = row_indices
        return first_rows

    def sum_member_outputs(self, member_outputs: Iterable[np.ndarray]) -> np.ndarray:
        """Return the sum of the weighted `member_outputs` and the weighted prior."""
        return np.asarray(sum(member_outputs, self.prior_smoothing * self.prior))

    def iter_batches[Batch: Queries](self, queries: Batch) -> Iterator[Batch]:
        """Yield `queries` in batches that take a bounded amount of memory to predict."""
        is_encoded = isinstance(queries, np.ndarray)  # Training rows are already encoded.
        coordinate_count = 0 if is_encoded else max(member.encoder.coordinate_count for member in self.members)
        batch_size = max(1, MAX_BATCH_VALUES // (coordinate_count + self.target.output_count))
        for start in range(0, len(queries) or 1, batch_size):
            rows = slice(start, start + batch_size)
            yield cast(Batch, queries[rows] if isinstance(queries, np.ndarray) else queries.take(rows))


def cache_per_model[Value](compute: Callable[[Model], Value]) -> Callable[[Model], Value]:
    """Store the result of `compute` in the model's `cache`. A result that refers to the model makes a cycle."""

    @wraps(compute)
    def get_cached(model: Model) -> Value:
        model = model.statistics_model
        if get_cached not in model.cache:
            model.cache[get_cached] = compute(model)
        return cast(Value, model.cache[get_cached])

    return get_cached


def get_fitted_model(estimator: Any) -> Model:
    """Return the model of a fitted Auto `estimator`. A `Model` is returned unchanged."""
    model = getattr(estimator, "model_", estimator)
    if not isinstance(model, Model):
        raise ValueError(
            "Expected a fitted nearkin.AutoKNNClassifier or nearkin.AutoKNNRegressor with its rows on one machine; "
            f"got {type(estimator).__name__}."
        )
    return model


@dataclass(frozen=True, eq=False, kw_only=True)
class MemberTableIndex(TableIndex):
    """A model's training rows, indexed in the metric space of one `member`."""

    member: EnsembleMember

    @cached_property
    def index(self) -> Index:
        source = self.member.source
        if self.recall is None:
            return source.get_index()
        return Index(source.get_rows(), **source.index_options, recall=self.recall)

    def encode_points(self, queries: Dataset) -> Points:
        return self.member.encode_queries(queries)

    @property
    def has_offsets(self) -> bool:
        return self.member.embedding is None and super().has_offsets


def get_table_index(model: Model) -> MemberTableIndex:
    """Return the index of the member of `model` with the largest ensemble weight, preferring one with an embedding."""
    member = max(
        model.members, key=lambda member: (member.embedding is not None, sum(member.ensemble_weights.values()))
    )
    return MemberTableIndex(
        dataset=model.dataset,
        encoder=member.encoder,
        scale=member.space.scale,
        metric=member.space.metric,
        member=member,
    )
