"""The sharded neighbor source of the Dask estimators.

1. Each partition is reduced to a `DataSummary`, and those are merged into statistics of all rows.
2. With those, the model that was tuned on a sample becomes a `ModelSkeleton`: a fitted model without rows.
3. Each partition is indexed with the skeleton, as a `ModelShard`.
4. For a batch of queries, each shard returns its nearest groups of duplicate rows and their target sums. Those
   `ShardNeighbors` are merged, and then aggregated like the neighbors from a local source.
5. To explain predictions, `SubsetFetcher` copies the neighbors' rows to the client, where `inspection` can use them.
"""

import sys
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, fields, replace
from functools import partial, reduce
from typing import Any, NamedTuple

import dask
import numpy as np
from dask.delayed import Delayed, delayed
from scipy.sparse import csr_array

from nearkin.dask.partitions import ShardData, merge_shard_data, to_task
from nearkin.dask.shards import search_in_rounds, tree_reduce
from nearkin.estimators._base import ClassWeight
from nearkin.inspection.attribution import ModelSubset
from nearkin.model.ensemble import Model
from nearkin.model.member import EnsembleMember
from nearkin.model.scenarios import Scenario
from nearkin.neighbors.aggregation import GroupTargetSums, SparseTargetSums
from nearkin.neighbors.neighborhoods import TIE_TOLERANCE, GroupedRows, LocalFitAxes, Neighborhoods
from nearkin.neighbors.weights import LOCAL_FITS
from nearkin.preprocessing.column_types.base import DatasetStatistics
from nearkin.preprocessing.dataset import Dataset
from nearkin.preprocessing.encoder import Encoder, Points
from nearkin.preprocessing.target import Target, check_target, compute_class_weights, concatenate_targets
from nearkin.search.engines.deduplicate import create_singleton_groups
from nearkin.search.results import NO_ROW, Within, concatenate_ranges
from nearkin.search.validation import stack_rows

# The sample size for the typical column values and distances in explanations. More rows slow the first explanation.
REFERENCE_SAMPLE_ROWS = 20_000


class DataSummary(NamedTuple):
    """What encoding and aggregation need to know about the rows of one or more partitions."""

    row_count: int
    statistics: DatasetStatistics
    target: Target  # One row per class, with the total weight of that class; or the minimum and the maximum target.
    has_custom_ids: bool


def summarize_data(data: ShardData | None) -> DataSummary | None:
    """Summarize one partition. `data` is None if it has no usable row."""
    if data is None:
        return None
    if (target := data.target).classes is None:
        target = target.take(np.array([target.values.argmin(), target.values.argmax()]))
    else:
        class_totals = np.bincount(target.values, target.sample_weights, target.output_count) * 1.0
        target = replace(target, values=np.arange(target.output_count), sample_weights=class_totals)
    return DataSummary(
        row_count=len(data),
        statistics=DatasetStatistics.from_dataset(data.dataset),
        target=target,
        has_custom_ids=data.has_custom_ids,
    )


def merge_summaries(summaries: Iterable[DataSummary | None]) -> DataSummary:
    """Merge the `summaries` that are not None."""
    row_counts, statistics, targets, id_flags = zip(*filter(None, summaries), strict=True)
    return DataSummary(
        row_count=sum(row_counts),
        statistics=reduce(DatasetStatistics.merge, statistics),
        target=concatenate_targets(targets),
        has_custom_ids=any(id_flags),
    )


def _add_unsampled_categories(sample: Dataset, summary: DataSummary) -> Dataset:
    """Append the categories of `summary` that `sample` lacks, so that the existing ones keep their codes."""
    schema = (
        replace(column, categories=(*column.categories, *sorted(counts.keys() - set(column.categories))))
        for column, counts in zip(sample.schema, summary.statistics.category_counts, strict=True)
    )
    return replace(sample, schema=tuple(schema))


@dataclass(frozen=True, eq=False, kw_only=True)
class ModelSkeleton:
    """A fitted model without its training rows, which all shards share."""

    model: Model  # Its target is that of the `DataSummary`.
    axes: list[LocalFitAxes | None]  # Per entry of `all_members`; None if that member has no local fit.
    class_weights: np.ndarray | None
    row_count: int  # Over all partitions.
    has_custom_ids: bool  # Whether the rows keep their IDs.

    def build_model(self, data: ShardData) -> Model:
        """Return the model with `data` as its training rows. The target of `data` must list all the model's classes."""
        dataset, target = data.dataset, data.target
        target = target if self.class_weights is None else target.scale_weights(self.class_weights[target.values])
        return self.model.map_members(
            lambda member: replace(member, dataset=dataset, target=target),
            dataset=dataset,
            target=target,
            explicit_row_metadata=data.metadata,
        )


def build_skeleton(sample_model: Model, summary: DataSummary, class_weight: ClassWeight, engine: str) -> ModelSkeleton:
    """Remove the rows from `sample_model`, and refit its scales, categories and class weights to `summary`.

    A member with an embedding keeps the encoder with which that embedding was learned.
    """
    sample = _add_unsampled_categories(sample_model.dataset, summary)
    empty_dataset = sample.take(np.arange(0))
    target = replace(summary.target, positive=sample_model.target.positive, threshold=sample_model.target.threshold)
    check_target(target)
    class_weights = compute_class_weights(target, class_weight)
    if class_weights is None and sample_model.class_factors:
        class_weights = sample_model.get_class_factors(target)
    if class_weights is not None:
        target = target.scale_weights(class_weights[target.values])

    def drop_rows(member: EnsembleMember) -> EnsembleMember:
        encoder = member.encoder if member.embedding else member.space.fit_encoder(sample, summary.statistics)
        encoder = Encoder.from_dict(encoder.to_dict(), empty_dataset)  # The round trip drops the sample's rows.
        return replace(
            member,
            dataset=empty_dataset,
            target=target,
            fixed_encoder=encoder,
            precomputed_points=None,
            n_jobs=1,
            engine=engine,
        )

    def fit_axes(member: EnsembleMember) -> LocalFitAxes | None:
        has_local_fit = any(weighting.name in LOCAL_FITS for weighting in member.ensemble_weights)
        return LocalFitAxes.fit(member.encode_queries(sample_model.dataset).coordinates) if has_local_fit else None

    def update_scenario(scenario: Scenario) -> Scenario:
        """Return `scenario` without rows, and with conditions that account for the column maxima of all partitions."""
        maxima = summary.statistics.moments.high
        conditions = tuple(
            condition.update_from_rows(replace(sample, values=np.vstack([sample.values, maxima])))
            for condition in scenario.conditions
        )
        return Scenario(tuple(map(drop_rows, scenario.members)), conditions=conditions)

    scenarios = tuple(map(update_scenario, sample_model.scenarios))
    model = Model(
        dataset=empty_dataset, target=target, scenarios=scenarios, prior_smoothing=sample_model.prior_smoothing
    )
    return ModelSkeleton(
        model=model,
        axes=[*map(fit_axes, model.all_members)],
        class_weights=class_weights,
        row_count=summary.row_count,
        has_custom_ids=summary.has_custom_ids,
    )


def build_model_shards(skeleton: ModelSkeleton, partitions: Sequence[Delayed]) -> Sequence[Delayed]:
    """Build a `ModelShard` from each lazy `ShardData` in `partitions`, and persist it on the worker that built it."""
    skeleton_task = to_task(skeleton)
    shards: Sequence[Delayed] = dask.persist(*(delayed(_build_model_shard)(skeleton_task, data) for data in partitions))
    dask.compute(*map(delayed(bool), shards))  # Wait for the shards, so that any build error is raised here.
    return shards


def _build_model_shard(skeleton: ModelSkeleton, data: ShardData) -> ModelShard:
    all_classes = replace(skeleton.model.target.take(np.arange(0)), sample_weights=None)
    metadata = data.metadata if skeleton.has_custom_ids else data.metadata._replace(ids=None)
    data = replace(data, target=concatenate_targets([all_classes, data.target]), metadata=metadata)
    members = [*map(MemberShard, skeleton.build_model(data).all_members, skeleton.axes, strict=True)]
    # Pruning drops the sample's texts, and all cached features.
    return ModelShard(data.subset_and_prune(np.arange(len(data))), members)


class MemberShard:
    """The neighbor source of `member` on one partition. All shards have the same `axes`, if it has a local fit."""

    def __init__(self, member: EnsembleMember, axes: LocalFitAxes | None) -> None:
        self.source, self.axes, sums = member.source, axes, member.target_sums.sums
        shape = (len(sums.starts) - 1, member.target.output_count)
        self.target_sums = csr_array((sums.values, sums.outputs, sums.starts), shape)

    def __sizeof__(self) -> int:
        """Return the approximate bytes of the points, the index's copy of them, and the per-row metadata."""
        return int(2 * self.source.get_rows().nbytes + 64 * self.source.row_count)


@dataclass(frozen=True, eq=False)
class ModelShard:
    data: ShardData
    members: list[MemberShard]  # Per entry of `all_members`.

    def __sizeof__(self) -> int:
        """Return the size in bytes, which Dask uses to decide on data transfers and on spilling to disk."""
        return sum(map(sys.getsizeof, [self.data, *self.members]))


class ShardNeighbors(NamedTuple):
    """One entry per query and neighboring group of duplicate rows, sorted by (query, distance, group key)."""

    query_indices: np.ndarray
    distances: np.ndarray
    group_keys: np.ndarray  # The shard index in the high 32 bits, and the group ID within that shard in the low 32.
    row_counts: np.ndarray
    group_weights: np.ndarray
    projected_points: np.ndarray  # On the axes of the local fit.
    target_sums: Any

    def take(self, indices: np.ndarray) -> ShardNeighbors:
        return ShardNeighbors._make(field[indices] for field in self)

    def compute_radii(self, query_count: int, k: int) -> np.ndarray:
        """Return, per query, the radius that includes its `k` nearest rows and their ties; inf if it has fewer rows."""
        starts = np.searchsorted(self.query_indices, np.arange(query_count + 1))
        cumulative_counts = np.append(0, np.cumsum(self.row_counts))
        kth = np.searchsorted(cumulative_counts, cumulative_counts[starts[:-1]] + k) - 1
        return np.where(kth < starts[1:], np.append(self.distances, np.inf)[kth] * (1 + TIE_TOLERANCE), np.inf)

    def to_neighborhoods(
        self, points: Points, member: EnsembleMember, axes: LocalFitAxes | None
    ) -> tuple[Neighborhoods, GroupTargetSums]:
        """Return the neighborhoods of `points` and the target sums as a local source would, one group per entry."""
        query_count, indices = len(points.coordinates), np.arange(len(self.query_indices))
        entries = self.take(indices)  # Copy, because deserialized arrays may be read-only.
        groups, csr = create_singleton_groups(len(indices)), entries.target_sums
        rows = GroupedRows(
            groups=groups,
            fair_ties=member.space.ties == "fair",
            sizes=entries.row_counts,
            group_weights=entries.group_weights,
            axes=axes,
            projected_points=entries.projected_points,
        )
        result = Within(np.searchsorted(entries.query_indices, np.arange(query_count + 1)), entries.distances, indices)
        neighborhoods = Neighborhoods(rows, points.coordinates, np.arange(query_count), result).add_offsets(points)
        starts, outputs = csr.indptr.astype(np.int64), csr.indices.astype(np.int64)
        sums = SparseTargetSums(
            starts=starts, outputs=outputs, values=csr.data, row_sum_indices=indices, row_values=csr.data
        )
        return neighborhoods, GroupTargetSums(member.target, groups, sums)


def search_model_shards(
    shards: Sequence[Delayed], member_index: int, points: Delayed, *, max_query_count: int, k: int, batch_index: int
) -> Delayed:
    """Return the lazy `ShardNeighbors` of `points` for one member. `batch_index` selects the first of `shards`."""

    def submit_search(shard_index: int, radii: Delayed | None) -> Delayed:
        return delayed(_search_model_shard)(shards[shard_index], member_index, shard_index, points, k, radii)

    merge_results = partial(_merge_neighbors, max_query_count, k)
    get_radii = partial(ShardNeighbors.compute_radii, query_count=max_query_count, k=k)
    return search_in_rounds(range(len(shards)), batch_index, submit_search, merge_results, get_radii)


def _search_model_shard(
    shard: ModelShard, member_index: int, shard_index: int, points: Points, k: int, radii: Any
) -> ShardNeighbors:
    member, results = shard.members[member_index], []
    radii = None if radii is None else radii[: len(points.coordinates)]
    for batch in member.source.find_neighborhoods(points.coordinates, min(k, member.source.row_count), radii):
        is_valid = batch.group_ids != NO_ROW
        group_ids, axes = batch.group_ids[is_valid], member.axes
        projected = (
            np.empty((len(group_ids), 0))
            if axes is None
            else axes.project_points(batch.rows.get_group_points(group_ids))
        )
        result = ShardNeighbors(
            query_indices=batch.repeat_per_entry(batch.query_indices)[is_valid],
            distances=batch.distances[is_valid],
            group_keys=(shard_index << 32) + group_ids,
            row_counts=batch.counts[is_valid],
            group_weights=batch.group_weights[is_valid],
            projected_points=projected,
            target_sums=member.target_sums[group_ids],
        )
        results.append(result)
    return _merge_neighbors(len(points.coordinates), k, *results)


def _merge_neighbors(query_count: int, k: int, *results: ShardNeighbors) -> ShardNeighbors:
    """Merge `results`, keeping each query's `k` nearest rows and their ties."""
    merged = ShardNeighbors._make(map(stack_rows, zip(*results, strict=True)))
    merged = merged.take(np.lexsort([merged.group_keys, merged.distances, merged.query_indices]))
    return merged.take(np.flatnonzero(merged.distances <= merged.compute_radii(query_count, k)[merged.query_indices]))


class SubsetFetcher:
    """Copies rows from `shards` to the client for explanations. The constructor fetches those that all need."""

    def __init__(self, skeleton: ModelSkeleton, shards: Sequence[Delayed]) -> None:
        self.skeleton, self.shards, reference = skeleton, shards, skeleton.model.dataset
        extremes = [delayed(_select_extreme_rows)(shard.data) for shard in shards]
        reference_task, fraction = to_task(reference), REFERENCE_SAMPLE_ROWS / skeleton.row_count
        samples = (delayed(_sample_shard)(shard, fraction, seed) for seed, shard in enumerate(shards))
        merged_extremes = tree_reduce(extremes, _merge_extreme_rows, reference_task)
        self.extreme_rows, *sample_data = dask.compute(merged_extremes, *samples)
        self.reference_model = skeleton.build_model(merge_shard_data(reference, self.extreme_rows, *sample_data))

    def fetch_subset(self, keys_by_member: Sequence[np.ndarray]) -> ModelSubset:
        """Return a model with the rows of `keys_by_member`: `ShardNeighbors.group_keys` per entry of `all_members`."""
        skeleton, pairs = self.skeleton, [np.divmod(np.unique(keys), 1 << 32) for keys in keys_by_member]
        tasks = (
            delayed(_select_group_rows)(self.shards[index], [groups[shards == index] for shards, groups in pairs])
            for index in np.unique(np.concatenate([shards for shards, _ in pairs]))
        )
        model = skeleton.build_model(merge_shard_data(skeleton.model.dataset, self.extreme_rows, *dask.compute(*tasks)))
        for member, axes in zip(model.all_members, skeleton.axes, strict=True):
            member.source.prepare_groups().axes = axes
        model_fields = {field.name: getattr(model, field.name) for field in fields(Model) if field.init}
        return ModelSubset(**model_fields, sample_model=self.reference_model, full_prior=skeleton.model.prior)


def _select_extreme_rows(data: ShardData) -> ShardData:
    """Return the first row of each class, and the rows with the minimum and maximum of each column and the target."""
    y = data.target.values
    row_indices = [] if data.target.classes is None else np.unique(y, return_index=True)[1].tolist()
    for values in *data.dataset.values.T, y:
        if not np.isnan(values).all():
            row_indices += [np.nanargmin(values), np.nanargmax(values)]
    return data.subset_and_prune(np.unique(row_indices))


def _merge_extreme_rows(reference: Dataset, *parts: ShardData) -> ShardData:
    return _select_extreme_rows(merge_shard_data(reference, *parts))


def _sample_shard(shard: ModelShard, fraction: float, seed: int) -> ShardData:
    return shard.data.subset_and_prune(np.flatnonzero(np.random.default_rng(seed).random(len(shard.data)) < fraction))


def _select_group_rows(shard: ModelShard, group_ids_by_member: list[np.ndarray]) -> ShardData:
    """Return the rows of `shard` that are in any of the groups in `group_ids_by_member`."""
    row_indices = []
    for member, group_ids in zip(shard.members, group_ids_by_member, strict=True):
        groups = member.source.prepare_groups().groups
        starts = groups.starts[group_ids]
        row_indices.append(groups.members[concatenate_ranges(starts, groups.starts[group_ids + 1] - starts)])
    return shard.data.subset_and_prune(np.unique(np.concatenate(row_indices)))
