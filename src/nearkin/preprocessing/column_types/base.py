"""The interfaces of a column type: `Column` converts cells to values, and `Encoding` converts values to coordinates."""

import threading
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Collection, Hashable
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple, Protocol, Self, cast

import numpy as np
import polars as pl

from nearkin.preprocessing.column_names import get_column_name
from nearkin.preprocessing.parsing.parser import ColumnParser, ParseCandidates
from nearkin.preprocessing.scaling import Moments
from nearkin.preprocessing.target import Target
from nearkin.preprocessing.transform import StateDict, Transform


@dataclass(frozen=True)
class Column(ABC):
    """The fitted schema of one column: a `Transform` from each cell to one float64, or NaN if it is missing.

    A subclass is a frozen dataclass. If it adds fields, it extends `to_dict` and `from_dict` with a key for each.

    Parameters
    ----------
    name : str
        The column name in the user's table.
    categories : tuple of str
        For a type whose values are indices into a list, that list.
    format : str or None
        For a type whose text can be parsed in several formats, the format of the training cells. With None, it is
        detected in each batch of queries.
    """

    kind: ClassVar[str]  # The name of the type in the model file.
    heading: ClassVar[str]  # The heading under which `nearkin fit` lists columns of this type.
    encoding: ClassVar[type[ColumnEncoding]]
    is_nominal: ClassVar[bool] = False  # Whether values can only be compared for equality.

    name: str
    categories: tuple[str, ...] = ()
    format: str | None = None

    @classmethod
    @abstractmethod
    def accepts(cls, parsed: pl.Series) -> bool:
        """Return whether the `parsed` training column is of this type."""

    @classmethod
    def fit(cls, parsed: pl.Series, raw: pl.Series, parser: ColumnParser) -> Self:
        """Fit the schema of a training column, which `parser` has converted from `raw` to `parsed`."""
        return cls(get_column_name(raw))

    def parse(self, raw: pl.Series, parser: ColumnParser, detected_format: str | None) -> pl.Series | ParseCandidates:
        """Parse the `raw` query cells as in training. If the format matters, return a candidate for each format.

        `detected_format` is the format of earlier queries from the same file, if they determined one.
        """
        return raw

    def to_values(self, parsed: pl.Series) -> tuple[np.ndarray, Self]:
        """Return the values of the `parsed` cells, and this column extended with any new categories in them."""
        return parsed.cast(pl.Float64).to_numpy(), self

    def try_fast_conversion(self, cells: Any) -> np.ndarray | list[float] | None:
        """Return the values of `cells`, an array or a list, or None if they need parsing.

        This must not use polars: see `_fork_safety.py`.
        """
        return None

    @abstractmethod
    def decode_values(self, values: np.ndarray, training_values: np.ndarray) -> pl.Series:
        """Convert `values` back to cells. `training_values` keep the dtype from depending on a few rows."""

    @property
    def levels(self) -> tuple[str, ...]:
        """The labels of the values 0, 1 and so on, if the column is discrete. Plots use them as tick labels."""
        return self.categories

    @property
    def default_format(self) -> str | None:
        """The format in which an ambiguous query cell is parsed."""
        return self.format

    def prune_unused(self, values: np.ndarray) -> Self:
        """Return this column without the categories or items that `values` do not refer to."""
        return self

    def to_dict(self) -> StateDict:
        """Return the type name and the fields, under their keys in the model file."""
        return {"kind": self.kind, "name": self.name, "categories": self.categories, "format": self.format}

    @classmethod
    def from_dict(cls, state: StateDict, values: np.ndarray, /) -> Self:
        """Restore the column from `state`. A subclass validates its fields, also against the training `values`."""
        return cls(state["name"], tuple(state["categories"]), state["format"])


class DatasetLike(Protocol):
    """The part of `Dataset` that encodings read. `Dataset` imports the column types, so they cannot import it."""

    @property
    def schema(self) -> tuple[Column, ...]: ...

    @property
    def values(self) -> np.ndarray: ...

    def __len__(self) -> int: ...

    def find_encoded_columns(self, encoding: type) -> np.ndarray: ...


class DatasetStatistics(NamedTuple):
    """Statistics that merge across partitions. Given those of all rows, `fit_encoder` needs only a sample of rows."""

    moments: Moments
    category_counts: list[Counter[str]]  # For each column, the row count of each category.

    @classmethod
    def from_dataset(cls, dataset: DatasetLike) -> DatasetStatistics:
        """Compute the statistics of `dataset`, which is one partition."""
        counters = [Counter[str]() for _ in dataset.schema]
        for column, values, counter in zip(dataset.schema, dataset.values.T, counters, strict=True):
            if column.is_nominal and column.categories:
                for index, row_count in zip(*np.unique(values[~np.isnan(values)], return_counts=True), strict=True):
                    counter[column.categories[int(index)]] += int(row_count)
        return cls(Moments.from_values(dataset.values), counters)

    def merge(self, other: DatasetStatistics) -> DatasetStatistics:
        """Return the statistics of these rows and those of `other` combined."""
        counters = [*map(Counter.__add__, self.category_counts, other.category_counts, strict=True)]
        return DatasetStatistics(self.moments.merge(other.moments), counters)


class ProjectionCache:
    """A thread-safe cache of projections and target encodings, for the encoders that are fitted on the same rows."""

    def __init__(self) -> None:
        self._locks: dict[Hashable, threading.Lock] = {}
        self._entries: dict[Hashable, Any] = {}

    def get_or_fit[Fitted](self, key: Hashable, fit: Callable[[], Fitted]) -> Fitted:
        """Return the entry for `key`. Only the first caller runs `fit`, and concurrent callers wait for it."""
        with self._locks.setdefault(key, threading.Lock()):
            if key not in self._entries:
                self._entries[key] = fit()
            return cast(Fitted, self._entries[key])


class TargetEncodingContext(NamedTuple):
    """The target and the options with which a supervised encoding is fitted."""

    target: Target
    split_ids: np.ndarray | None = None  # One ID per row. Rows with the same ID must not predict each other.
    seed: int = 0
    deadline: float = np.inf  # In `time.monotonic` seconds.
    thread_count: int = 1
    cache: ProjectionCache | None = None


class EncoderSettings(NamedTuple):
    """The arguments that `fit_encoder` passes to each `ColumnEncoding`."""

    scale: str
    statistics: DatasetStatistics | None
    keep_constants: bool
    context: TargetEncodingContext | None
    coded_columns: Collection[int]  # The indices of the columns that `LowDiscrepancyEncoder` encodes.


class Encoding(Transform[DatasetLike], Protocol):
    """A map from values to coordinates. It handles all its columns at once, so that a wide table takes one call."""

    name: ClassVar[str]  # Its key in the model file.

    @property
    def coordinate_to_column(self) -> np.ndarray:
        """The index of the source column of each coordinate."""

    def encode(self, dataset: DatasetLike, power: int) -> tuple[np.ndarray, np.ndarray | float]:
        """Return the coordinates and offsets (see `Points`) of `dataset`, for a metric of differences to `power`."""


class ColumnEncoding(Encoding, Protocol):
    """The `Encoding` of a column type."""

    @classmethod
    def fit(cls, dataset: DatasetLike, settings: EncoderSettings) -> Self:
        """Fit on the training values in the columns at `dataset.find_encoded_columns(cls)`."""
