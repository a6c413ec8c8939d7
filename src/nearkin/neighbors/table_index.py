"""A searchable table with no target: its dataset, an encoder and an index."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from nearkin.preprocessing.column_types import CategoryColumn, Column, NumberColumn, TextColumn
from nearkin.preprocessing.dataset import Dataset
from nearkin.preprocessing.encoder import METRIC_POWERS, Encoder, Points, fit_encoder
from nearkin.preprocessing.feature_extraction.text import hstack_blocks
from nearkin.search import Index, Within
from nearkin.search.factory import EngineName
from nearkin.search.metrics import METRIC_ALIASES, METRIC_NAME_BY_P, SCALE_SENSITIVE_METRICS
from nearkin.search.results import Matrix

# At least MIN_SHARED_UNIT_COLUMNS numeric columns are assumed to share a unit, as pixels and embeddings do, if no range
# exceeds MAX_SHARED_UNIT_RATIO times the lower quartile of the ranges. Scaling would only amplify the noise of
# low-variance columns.
MIN_SHARED_UNIT_COLUMNS, MAX_SHARED_UNIT_RATIO = 32, 4


@dataclass(frozen=True, eq=False, kw_only=True)
class TableIndex:
    """An index over the encoded rows of a table, created by `build_table_index`. Results hold row indices.

    Queries must have the schema of `dataset`. If `queries` is None, each row is a query and is not its own neighbor.
    Points are a CSR matrix if the table has text columns or is sparse.
    """

    dataset: Dataset
    encoder: Encoder
    scale: str
    metric: str  # Between encoded points, as `Index` accepts it.
    p: float | None = None
    engine: EngineName = "auto"
    recall: float | None = None
    n_jobs: int | None = None

    @cached_property
    def index(self) -> Index:
        points = self.encode_points(self.dataset).coordinates
        return Index(points, self.metric, p=self.p, engine=self.engine, recall=self.recall, n_jobs=self.n_jobs)

    def encode_points(self, queries: Dataset) -> Points:
        """Encode `queries` as points in the index's space."""
        return self.encoder.encode(queries)

    @property
    def has_offsets(self) -> bool:
        """Whether a query may have a distance offset: see `Points`."""
        return self.encoder.metric != "cosine"

    def encode_with_offsets(self, queries: Dataset) -> Matrix:
        """Encode `queries` with the offset as a last coordinate, so that the metric alone gives distances to rows."""
        points = self.encode_points(queries)
        if not self.has_offsets:
            return points.coordinates
        offsets = np.zeros(len(queries)) if points.offsets is None else points.offsets
        return hstack_blocks([points.coordinates, offsets[:, None] ** (1 / points.power)])

    def query(self, queries: Dataset | None, k: int) -> tuple[np.ndarray, np.ndarray]:
        """Return the distances and indices of the `k` nearest rows of each query."""
        if queries is None:
            return self.index.query(None, k)
        points = self.encode_points(queries)
        distances, row_indices = self.index.query(points.coordinates, k)
        return points.add_offsets(distances, np.arange(len(queries))[:, None]), row_indices

    def query_radius(self, queries: Dataset | None, radius: float) -> Within:
        """Return the rows within `radius` of each query, like `Index.query_radius`."""
        if queries is None:
            return self.index.query_radius(None, radius)
        points = self.encode_points(queries)
        starts, distances, row_indices = self.index.query_radius(points.coordinates, radius)
        distances = points.add_offsets(distances, np.repeat(np.arange(len(queries)), np.diff(starts)))
        retained = np.flatnonzero(distances <= radius)
        return Within(np.searchsorted(retained, starts), distances[retained], row_indices[retained])


def build_table_index(
    dataset: Dataset,
    scale: str | None = None,
    metric: str = "euclidean",
    *,
    p: float | None = None,
    engine: EngineName = "auto",
    recall: float | None = None,
    n_jobs: int | None = None,
) -> TableIndex:
    """Fit an encoder to `dataset`. `metric` is any name that `Index` accepts. If `scale` is None, one is chosen."""
    metric_name = METRIC_ALIASES.get(metric, metric)
    metric_name = (
        METRIC_NAME_BY_P.get(2 if p is None else p, metric_name) if metric_name == "minkowski" else metric_name
    )
    dataset = replace(dataset, schema=tuple(_convert_for_matching(column, dataset) for column in dataset.schema))
    scale = scale or _choose_scale(dataset, metric_name)
    # Other metrics are encoded as for cosine, which has no offsets, and may need dense rows.
    is_encoder_metric = metric_name in METRIC_POWERS
    encoder_metric = metric_name if is_encoder_metric else "cosine"
    encoder = fit_encoder(dataset, scale, encoder_metric, keep_constants=scale == "none", exact=is_encoder_metric)
    return TableIndex(
        dataset=dataset, encoder=encoder, scale=scale, metric=metric, p=p, engine=engine, recall=recall, n_jobs=n_jobs
    )


def _convert_for_matching(column: Column, dataset: Dataset) -> Column:
    """Use text-matching terms for a text `column`, or for a column of unique labels that is the only column."""
    if isinstance(column, TextColumn):
        return TextColumn(column.name, for_matching=True).with_items(column.items)
    if type(column) is CategoryColumn and dataset.values.shape == (len(column.categories), 1):
        return TextColumn(column.name, for_matching=True).with_items(column.categories)
    return column


def _choose_scale(dataset: Dataset, metric: str) -> str:
    """Standardize only for a `metric` that sums differences. The others use angles, sets, or their own scaling."""
    needs_scaling = metric in SCALE_SENSITIVE_METRICS and len(dataset.schema) > 1 and not _has_shared_unit(dataset)
    return "standard" if needs_scaling else "none"


def _has_shared_unit(dataset: Dataset) -> bool:
    if len(dataset.schema) < MIN_SHARED_UNIT_COLUMNS or {*map(type, dataset.schema)} != {NumberColumn}:
        return False
    ranges = np.fmax.reduce(dataset.values) - np.fmin.reduce(dataset.values)
    ranges = ranges[ranges > 0]
    return len(ranges) > 0 and bool(ranges.max() <= MAX_SHARED_UNIT_RATIO * np.quantile(ranges, 0.25))
