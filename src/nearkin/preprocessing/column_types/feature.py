"""The base of text, embedding and sparse columns, which dictionary-encode their cells, and their `Encoding`."""

from abc import abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, ClassVar, Self

import numpy as np
import scipy

from nearkin._sampling import sample_indices
from nearkin.preprocessing.column_types.base import (
    Column,
    DatasetLike,
    EncoderSettings,
    ProjectionCache,
    TargetEncodingContext,
)
from nearkin.preprocessing.feature_extraction.projection import CountSketch, RidgeProjection, TrainingExamples
from nearkin.preprocessing.feature_extraction.text import FeatureWeights, IdentityProjection, Vocabulary, hstack_blocks
from nearkin.preprocessing.transform import StateDict, are_valid_indices, validate_state

# The sample size for fitting feature weights, projections and target encodings. More gain little for their cost.
MAX_ENCODING_ROWS = 100_000

# A supervised projection needs this many distinct cells. Fewer carry no usable signal.
MIN_DISTINCT_ITEMS = 10


@dataclass(frozen=True, eq=False)
class FeatureEncoder:
    """An `Encoding` of each column's features: a `RidgeProjection` if there is a target, or else a `CountSketch`."""

    name: ClassVar[str] = "features"

    projections: dict[int, CountSketch | RidgeProjection]  # By column index.

    @classmethod
    def fit(cls, dataset: DatasetLike, settings: EncoderSettings) -> Self:
        projections: dict[int, CountSketch | RidgeProjection] = {}
        for index, column in get_feature_columns(dataset).items():
            values, context = dataset.values[:, index], settings.context
            projections[index] = _fit_sketch(column, values) if context is None else _fit_ridge(column, values, context)
        return cls(projections)

    @cached_property
    def coordinate_to_column(self) -> np.ndarray:
        return np.repeat([*self.projections], [projection.coordinate_count for projection in self.projections.values()])

    def set_initial_weights(self, weights: np.ndarray, coordinate_to_column: np.ndarray) -> None:
        """Write the initial weights of the ridge projections into `weights`, which covers a whole point."""
        for index, projection in self.projections.items():
            if isinstance(projection, RidgeProjection) and projection.coordinate_count:
                column_count = len(np.unique(coordinate_to_column))
                weights[coordinate_to_column == index] = projection.get_initial_weights(column_count)

    def encode(self, dataset: DatasetLike, power: int) -> tuple[np.ndarray, float]:
        blocks = []
        for index, column in get_feature_columns(dataset).items():
            values = dataset.values[:, index]
            blocks.append(self.projections[index].transform(column.get_features(values), values, power))
        return hstack_blocks(blocks), 0.0

    def to_dict(self) -> StateDict:
        return {"maps": [projection.to_dict() for projection in self.projections.values()]}

    @classmethod
    def from_dict(cls, state: StateDict, dataset: DatasetLike, /) -> Self:
        projections: dict[int, CountSketch | RidgeProjection] = {}
        for (index, column), entry in zip(get_feature_columns(dataset).items(), state["maps"], strict=True):
            feature_count = column.featurize([]).shape[1]
            projections[index] = (CountSketch if "slots" in entry else RidgeProjection).from_dict(entry, feature_count)
        return cls(projections)


class ExactFeatureEncoder(FeatureEncoder):
    """An `Encoding` that does not sketch texts or sparse rows, so their coordinates are sparse. It is never saved."""

    @classmethod
    def fit(cls, dataset: DatasetLike, settings: EncoderSettings) -> Self:
        projections: dict[int, Any] = {}
        for index, column in get_feature_columns(dataset).items():
            values = dataset.values[:, index]
            if column.is_dense:
                projections[index] = _fit_sketch(column, values)
            elif column.kind == "text":
                matrix = column.get_features(np.unique(values))
                projections[index] = Vocabulary.fit(matrix, column.fit_weights(matrix, is_supervised=False))
            else:
                projections[index] = IdentityProjection(column.featurize([]).shape[1])
        return cls(projections)


def _sample_present_rows(values: np.ndarray) -> np.ndarray:
    """Return the sorted indices of at most `MAX_ENCODING_ROWS` non-missing `values`."""
    return sample_indices(MAX_ENCODING_ROWS, np.flatnonzero(~np.isnan(values)))


def _fit_sketch(column: FeatureColumn, values: np.ndarray) -> CountSketch:
    matrix = column.get_features(np.unique(values[_sample_present_rows(values)]))
    return CountSketch.fit(matrix, column.fit_weights(matrix, is_supervised=False), column.is_dense)


def _fit_ridge(column: FeatureColumn, values: np.ndarray, context: TargetEncodingContext) -> RidgeProjection:
    row_indices, rng = _sample_present_rows(values), np.random.default_rng(context.seed)
    if len(np.unique(values[row_indices])) < MIN_DISTINCT_ITEMS:
        return RidgeProjection.create_empty()
    split_ids = None if context.split_ids is None else context.split_ids[row_indices]
    examples = TrainingExamples.from_rows(values[row_indices], context.target.take(row_indices), split_ids, rng)

    def fit_projection() -> RidgeProjection:
        matrix = column.get_features(examples.keys)
        weights = column.fit_weights(matrix, is_supervised=True)
        return RidgeProjection.fit(matrix, weights, examples, rng, context.deadline, context.thread_count)

    cache_key = column.name, *(array.tobytes() for array in examples)
    return (context.cache or ProjectionCache()).get_or_fit(cache_key, fit_projection)


@dataclass(frozen=True, eq=False)
class ItemTable:
    """Distinct cells, as strings or bytes. All folds and ensemble members share the table and its cached features."""

    items: Sequence[Any]
    featurize: Callable[[Sequence[Any]], Any]

    def find_indices(self, items: Sequence[Any]) -> dict[Any, int]:
        """Return a map from item to index that covers at least those of `items` that are in the table.

        The first lookup of a single item is a linear scan, which is faster than hashing the whole table.
        """
        if len(items) != 1 or "_was_scanned" in vars(self):
            return self.index_by_item
        vars(self)["_was_scanned"] = True
        return {item: index for index, item in enumerate(self.items) if item == items[0]}

    @cached_property
    def index_by_item(self) -> dict[Any, int]:
        return {item: index for index, item in enumerate(self.items)}

    @cached_property
    def feature_matrix(self) -> Any:
        return self.featurize(self.items)


@dataclass(frozen=True, eq=False)
class FeatureColumn(Column):
    """A column whose cells have many features. A value is an index into `training_items` followed by `query_items`.

    The items that only queries have are stored separately, so that a query's cost is independent of the training size.
    """

    encoding = FeatureEncoder
    is_nominal = True
    is_dense: ClassVar[bool] = False  # Whether most features of most cells are nonzero.
    empty_item: ClassVar[Any]  # The item with no features, which replaces a removed item.

    training_items: ItemTable | None = field(default=None, repr=False)
    query_items: ItemTable | None = field(default=None, repr=False)

    @abstractmethod
    def featurize(self, items: Sequence[Any]) -> Any:
        """Return a CSR matrix with a row of features for each of `items`."""

    @abstractmethod
    def fit_weights(self, matrix: Any, is_supervised: bool) -> FeatureWeights:
        """Fit feature weights on the training `matrix`: for prediction if `is_supervised`, or else for matching."""

    @property
    def items(self) -> list[Any]:
        """All items, indexed by value."""
        return [item for table in (self.training_items, self.query_items) if table for item in table.items]

    def with_items(self, items: Sequence[Any]) -> Self:
        """Return a copy whose only items are `items`."""
        empty = replace(self, training_items=None, query_items=None)
        return replace(empty, training_items=ItemTable(items, empty.featurize))

    def encode_items(self, items: Sequence[Any]) -> tuple[np.ndarray, Self]:
        """Return the values of `items`, which are None where missing, and this column extended with the unseen ones."""
        assert self.query_items is None
        table = self.training_items
        indices, item_count = (table.find_indices(items), len(table.items)) if table else ({}, 0)
        unseen = sorted({item for item in items if item is not None and item not in indices})
        unseen_indices = {item: item_count + index for index, item in enumerate(unseen)}
        values = np.array([indices.get(item, unseen_indices.get(item)) for item in items], np.float64)
        if table is None:
            return values, self.with_items(unseen)
        return values, replace(self, query_items=ItemTable(unseen, table.featurize))

    def decode_items(self, values: np.ndarray) -> list[Any]:
        """Return the item of each of `values`, or None for NaN."""
        items = self.items
        return [None if value != value else items[int(value)] for value in values]

    def get_features(self, values: np.ndarray) -> Any:
        """Return a CSR matrix with the features of each of `values`. The row of a missing value is empty."""
        assert self.training_items is not None
        blocks, source_rows, start = [self.featurize([self.empty_item])], np.zeros(len(values), np.int64), 0
        for table in filter(None, (self.training_items, self.query_items)):
            if (in_table := (values >= start) & (values < start + len(table.items))).any():
                source_rows[in_table] = sum(block.shape[0] for block in blocks) + np.arange(in_table.sum())
                indices = values[in_table].astype(np.int64) - start
                # Dense items are their own features, so caching those would only copy them.
                blocks.append(
                    self.featurize([table.items[i] for i in indices])
                    if self.is_dense
                    else table.feature_matrix[indices]
                )
                if in_table.all():
                    return blocks[-1]
            start += len(table.items)
        return scipy.sparse.vstack(blocks, format="csr")[source_rows]

    def prune_unused(self, values: np.ndarray) -> Self:
        """Replace the items that `values` do not refer to with `empty_item`, since projections store item indices."""
        used = set(values.tolist())
        return self.with_items([item if index in used else self.empty_item for index, item in enumerate(self.items)])

    def restore_items(self, items: Sequence[Any], values: np.ndarray) -> Self:
        """Return a copy with the deserialized `items`, after validating that the training `values` index them."""
        validate_state(are_valid_indices(values[~np.isnan(values)], len(items)), f"a {self.kind} index is out of range")
        return self.with_items(items)


def get_feature_columns(dataset: DatasetLike) -> dict[int, FeatureColumn]:
    """Return the text, embedding and sparse columns of `dataset`, by column index."""
    return {index: column for index, column in enumerate(dataset.schema) if isinstance(column, FeatureColumn)}
