"""Novelty detection: the distance from a query to the training rows, and the warning about queries that are far.

The model's own distance is unsuitable, because a learned one is constant beyond the training range and ignores some
columns. This module uses Euclidean distance on standardized, deduplicated rows, relative to the nearest-neighbor
distances among those rows.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy as np

from nearkin._logging import MAX_LISTED_ITEMS, format_list, is_warning_enabled, log_warning
from nearkin.inspection.column_profile import get_column_profile
from nearkin.io.read import FileTable
from nearkin.model.ensemble import MAX_BATCH_VALUES, Model, NoveltyReference, cache_per_model
from nearkin.model.member import encode_training_rows
from nearkin.preprocessing.column_types.datetime import CyclicalDateEncoder
from nearkin.preprocessing.dataset import MAX_VALUE_MAGNITUDE, Dataset
from nearkin.preprocessing.encoder import Encoder, fit_encoder
from nearkin.runtime.parallel import resolve_thread_count, run_row_blocks
from nearkin.search import Index
from nearkin.search.distance import ScaledMatrix, compute_reduced_distances
from nearkin.search.engines.deduplicate import group_duplicate_rows
from nearkin.search.metrics import EUCLIDEAN

# A query is far above this multiple of the 95th percentile of the training rows' nearest-neighbor distances.
# A smaller factor flags more valid queries, and a larger one misses more novel queries.
FAR_DISTANCE_FACTOR = 2.5

# Rows sampled to estimate the quantiles of those distances. Each costs one query.
QUANTILE_SAMPLE_ROWS = 500

# Below both sizes a model loads quickly, so its file omits the precomputed points and novelty reference.
MIN_SAVED_REFERENCE_ROWS, MIN_SAVED_REFERENCE_CELLS = 20_000, 1 << 22

# Size of the screening sample. Most queries are near one of its rows, and skip the search of all rows.
# Screening saves time from 4 times as many training rows.
SCREEN_ROWS = 1000

# A loaded model scans by brute force, until a batch has more queries than the first limit, or the scans add up to more
# passes over the training rows than the second, which is about the cost of building an index.
MAX_BRUTE_FORCE_QUERIES, MAX_BRUTE_FORCE_PASSES = 32, 3

# Maps the coordinates of queries to the distance from each to its nearest row.
_NearestDistanceSearch = Callable[[np.ndarray], np.ndarray]


class NoveltyScores(NamedTuple):
    remoteness: np.ndarray  # nearest-neighbor distance, divided by its median among the training rows
    far: np.ndarray


class _ReferenceSet:
    """The training rows, and in `quantiles` the median and the 95th percentile of their nearest-neighbor distances.

    The model caches it, so it must not refer to the model.
    """

    def __init__(self, encoder: Encoder, model: Model, saved_index: int) -> None:
        """Use the quantiles at `saved_index` in the model's `novelty_reference`, or compute them if it has none."""
        self.encoder, self.dataset, self.n_jobs = encoder, model.dataset, model.members[0].n_jobs
        self.scanned_row_count = 0
        if (saved := model.novelty_reference) and saved_index < len(saved.quantiles):
            self.quantiles = saved.quantiles[saved_index]
        else:
            sample = encoder.encode(model.dataset.take(model.sample_row_indices(QUANTILE_SAMPLE_ROWS))).coordinates
            index = self.indexes[-1]
            distances = index.query(sample, min(2, len(index)))[0][:, -1]  # The first neighbor is the row itself.
            self.quantiles = np.quantile(distances, [0.5, 0.95], method="lower") if distances.all() else np.ones(2)

    @cached_property
    def indexes(self) -> list[Index]:
        """An index of the screening sample, if there are enough distinct rows, and then one of all distinct rows."""
        points = encode_training_rows(self.dataset, self.encoder, None, self.n_jobs)
        representatives = group_duplicate_rows(points).representative_indices
        samples = [points[representatives[::step]]] if (step := len(representatives) // SCREEN_ROWS) >= 4 else []
        distinct_points = points[representatives] if len(representatives) < len(points) else points
        return [Index(rows, n_jobs=self.n_jobs) for rows in (*samples, distinct_points)]

    def should_use_index(self, query_count: int) -> bool:
        return (
            "indexes" in vars(self)
            or query_count > MAX_BRUTE_FORCE_QUERIES
            or self.scanned_row_count > MAX_BRUTE_FORCE_PASSES * len(self.dataset)
        )

    def scan_rows(self, coordinates: np.ndarray, rows: slice) -> np.ndarray:
        """Return the distance from each of `coordinates` to the nearest of `rows`, by brute force."""
        points = np.ascontiguousarray(self.encoder.encode(self.dataset.take(rows)).coordinates, np.float64)
        self.scanned_row_count += len(points)
        squared_distances = compute_reduced_distances(
            EUCLIDEAN, ScaledMatrix(points), np.ascontiguousarray(coordinates), 0, len(points)
        )
        return np.asarray(np.sqrt(squared_distances[:, : len(points)].min(axis=1)))

    def scan_all_rows(self, coordinates: np.ndarray) -> np.ndarray:
        """Return the distance from each of `coordinates` to the nearest training row, by brute force."""
        block_minima: list[np.ndarray] = []
        self.process_blocks(lambda rows: block_minima.append(self.scan_rows(coordinates, rows)))
        return np.asarray(np.min(block_minima, axis=0))

    def process_blocks(self, process_block: Callable[[slice], None]) -> None:
        """Call `process_block` on each block of training rows, in parallel."""
        shape = (len(self.dataset), self.encoder.coordinate_count)
        run_row_blocks(lambda start, stop: process_block(slice(start, stop)), shape, resolve_thread_count(self.n_jobs))


def build_novelty_reference(model: Model) -> NoveltyReference | None:
    """Build the statistics that a large model's file stores, so that a few queries can be scored without an index."""
    if len(model.dataset) < MIN_SAVED_REFERENCE_ROWS and model.dataset.values.size < MIN_SAVED_REFERENCE_CELLS:
        return None
    references = [
        _get_reference_set(model),
        *([_get_trendless_reference_set(model)] if get_time_column_maxima(model) else []),
    ]
    quantiles, profile = np.array([reference.quantiles for reference in references]), get_column_profile(model)
    return NoveltyReference(references[0].encoder, quantiles, np.array([profile.minima, profile.maxima]))


@cache_per_model
def get_time_column_maxima(model: Model) -> dict[int, float]:
    """Map the index of each column that increases with time to its maximum. Empty without forward validation."""
    maxima = {
        index: get_column_profile(model).maxima[index]
        for member in model.all_members
        for index in member.space.date_encoder.no_trend_columns
    }
    for scenario in model.scenarios:
        for condition in scenario.conditions:
            maxima |= condition.get_extrapolation_limits()
    return maxima


def score_novelty(model: Model, queries: Dataset, neighbor_indices: Sequence[np.ndarray] = ()) -> NoveltyScores:
    """Compute the novelty scores of `queries`.

    The reference set of a `ModelSubset` is only a sample, so pass the row indices of each query's neighbors as
    `neighbor_indices`. Their distances are an upper bound.
    """
    remoteness, far = np.empty(len(queries)), np.empty(len(queries), bool)
    for reference, query_indices in _route_queries(model, queries):
        batch, upper_bounds = queries.take(query_indices), np.full(len(query_indices), np.inf)
        for offset, query_index in enumerate(query_indices if neighbor_indices else ()):
            neighbors = model.dataset.take(neighbor_indices[query_index])
            upper_bounds[offset] = _compute_min_distance(
                reference.encoder, batch.take(slice(offset, offset + 1)), neighbors
            )
        use_index = reference.should_use_index(len(batch))
        search = partial(_search_index, reference.indexes[-1]) if use_index else reference.scan_all_rows
        remoteness[query_indices], far[query_indices] = _score_batch(model, batch, reference, search, upper_bounds)
    return NoveltyScores(remoteness, far)


def _compute_min_distance(encoder: Encoder, query: Dataset, rows: Dataset) -> float:
    """Return the distance to the nearest of `rows`. An unseen category adds distance only to rows without one."""
    encoded_query, encoded_rows = encoder.encode(query), encoder.encode(rows)
    query_offset, row_offsets = (0 if item.offsets is None else item.offsets for item in (encoded_query, encoded_rows))
    differences = (encoded_rows.coordinates - encoded_query.coordinates).clip(-MAX_VALUE_MAGNITUDE, MAX_VALUE_MAGNITUDE)
    return float(np.sqrt((differences * differences).sum(axis=1) + np.abs(query_offset - row_offsets)).min())


def compute_far_mask(model: Model, queries: Dataset) -> np.ndarray:
    """Return `score_novelty(model, queries).far`, skipping the full search for queries near the screening sample."""
    far = np.zeros(len(queries), bool)
    for reference, query_indices in _route_queries(model, queries):
        if not reference.should_use_index(len(query_indices)):
            far[query_indices] = _compute_far_mask_by_scan(model, queries.take(query_indices), reference)
            continue
        batch_size = max(MAX_BATCH_VALUES // reference.encoder.coordinate_count, 1)
        for start in range(0, len(query_indices), batch_size):
            candidates = query_indices[start : start + batch_size]
            for index in reference.indexes[-1 if len(candidates) == 1 else 0 :]:
                if len(candidates):
                    scores = _score_batch(model, queries.take(candidates), reference, partial(_search_index, index))
                    candidates = candidates[scores.far]
            far[candidates] = True
    return far


def _compute_far_mask_by_scan(model: Model, queries: Dataset, reference: _ReferenceSet) -> np.ndarray:
    """Scan a sample of the rows, and then block after block, until every query is near a row or no block remains."""
    out_of_range = get_column_profile(model).is_out_of_range(queries.values).any(axis=1)
    far = np.ones(len(queries), bool)

    def process_block(rows: slice) -> None:
        if (far & ~out_of_range).any():
            far[~_score_batch(model, queries, reference, partial(reference.scan_rows, rows=rows)).far] = False

    process_block(slice(None, None, len(model.dataset) // SCREEN_ROWS + 1))
    reference.process_blocks(process_block)
    return far


def _search_index(index: Index, coordinates: np.ndarray) -> np.ndarray:
    return index.query(coordinates)[0][:, 0]


def _score_batch(
    model: Model, queries: Dataset, reference: _ReferenceSet, search: _NearestDistanceSearch, upper_bounds: Any = np.inf
) -> NoveltyScores:
    """Score `queries` by the distances that `search` returns, capped at `upper_bounds`."""
    profile, points = get_column_profile(model), reference.encoder.encode(queries)
    median, percentile_95 = reference.quantiles
    # The model's own scaling may accept values that exceed this limit after standard scaling.
    coordinates = points.coordinates.clip(-MAX_VALUE_MAGNITUDE, MAX_VALUE_MAGNITUDE)
    distances = np.minimum(points.add_offsets(search(coordinates), np.arange(len(queries))), upper_bounds)
    # Distances between categories are bounded, so a mostly unmatched query only has to exceed the percentile.
    unmatched = profile.is_mostly_unmatched(queries.values) & (distances > percentile_95)
    out_of_range = profile.is_out_of_range(queries.values).any(axis=1)
    far = (distances > FAR_DISTANCE_FACTOR * percentile_95) | unmatched | out_of_range
    return NoveltyScores(distances / median, far)


def _route_queries(model: Model, queries: Dataset) -> Iterator[tuple[_ReferenceSet, np.ndarray]]:
    """Yield each reference set that applies to some of `queries`, with the indices of those queries.

    A model with forward validation expects later queries, so their distances exclude the time trend.
    """
    maxima = get_time_column_maxima(model)
    is_later = (queries.values[:, [*maxima]] > [*maxima.values()]).any(axis=1)
    if not is_later.all():
        yield _get_reference_set(model), np.flatnonzero(~is_later)
    if is_later.any():
        yield _get_trendless_reference_set(model), np.flatnonzero(is_later)


@cache_per_model
def _get_reference_set(model: Model) -> _ReferenceSet:
    return _ReferenceSet(_get_encoder(model), model, saved_index=0)


@cache_per_model
def _get_trendless_reference_set(model: Model) -> _ReferenceSet:
    encoder = _get_encoder(model).with_date_encoder(
        CyclicalDateEncoder(no_trend_columns=(*get_time_column_maxima(model),)), model.dataset
    )
    return _ReferenceSet(encoder, model, saved_index=1)


def _get_encoder(model: Model) -> Encoder:
    if saved := model.novelty_reference:
        return saved.encoder
    return fit_encoder(model.dataset, "standard", "euclidean", compact=model.members[0].space.compact)


class _FarQueryCollector:
    """Counts far queries over several batches, to log one warning about all of them."""

    def __init__(self, model: Model) -> None:
        self.model, self.query_count, self.far_count = model, 0, 0
        self.row_numbers: list[int] = []  # of the first `MAX_LISTED_ITEMS` far queries
        self.out_of_range = np.zeros(len(model.dataset.schema), bool)  # per column

    def add_batch(self, queries: Dataset, row_numbers: np.ndarray) -> None:
        far_indices = np.flatnonzero(compute_far_mask(self.model, queries))
        self.query_count += len(queries)
        self.far_count += len(far_indices)
        if len(far_indices):
            self.row_numbers += row_numbers[far_indices][: MAX_LISTED_ITEMS - len(self.row_numbers)].tolist()
            self.out_of_range |= get_column_profile(self.model).is_out_of_range(queries.values[far_indices]).any(axis=0)

    def log_summary(self, unit: str, source: str = "") -> None:
        """Warn if any query was far. `unit` is the noun for a row number, such as "line"; `source` names the input."""
        if not self.far_count:
            return
        is_single = self.far_count == 1
        if self.query_count == 1:
            message = "the query is far from all training rows, so the answer is a guess."
        else:
            verb, consequence = ("is", "its answer is a guess") if is_single else ("are", "their answers are guesses")
            row_numbers = format_list(self.row_numbers) + (" and more" if self.far_count > MAX_LISTED_ITEMS else "")
            message = (
                f"{self.far_count:,} of {self.query_count:,} queries {verb} far from all training rows, "
                f"so {consequence}: {source and source + ', '}{unit} {row_numbers}."
            )
        if names := [self.model.dataset.names[index] for index in np.flatnonzero(self.out_of_range)]:
            message += (
                f" {'It is' if is_single else 'Some are'} far outside the training range in {format_list(names)}."
            )
        log_warning(f"{message} `explain` shows the nearest rows.")


def warn_about_far_queries(model: Model, queries: Dataset) -> None:
    """Log a warning if any of `queries` is far. No search runs if warnings are disabled."""
    if len(queries) and is_warning_enabled():
        collector = _FarQueryCollector(model)
        collector.add_batch(queries, np.arange(len(queries)))
        collector.log_summary("row")


def iter_with_far_query_warning(
    model: Model, batches: Iterable[tuple[FileTable, Dataset]]
) -> Iterator[tuple[FileTable, Dataset]]:
    """Yield the `batches` of a file unchanged, and log one warning about their far queries after the last."""
    collector, unit, source = _FarQueryCollector(model), "", ""
    for table, queries in batches:
        collector.add_batch(queries, table.raw_table.line_numbers)
        unit, source = table.raw_table.line_unit, table.raw_table.source
        yield table, queries
    collector.log_summary(unit, source)
