"""Encode values as points, so that one numeric metric serves a table of mixed types.

Each column type names an `Encoding`. A point is the concatenation of the coordinates of all encodings:

    scaled numbers | their missing-value indicators | one-hot coordinates of the categories | and so on

A compact encoder does not one-hot encode the columns with the most categories. Their low-discrepancy codes and target
encoding come last.
"""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Literal, NamedTuple, Self

import numpy as np

from nearkin.preprocessing.column_types import COLUMN_TYPES
from nearkin.preprocessing.column_types.base import (
    ColumnEncoding,
    DatasetStatistics,
    EncoderSettings,
    Encoding,
    TargetEncodingContext,
)
from nearkin.preprocessing.column_types.categorical import count_levels
from nearkin.preprocessing.column_types.datetime import CyclicalDateEncoder
from nearkin.preprocessing.column_types.feature import ExactFeatureEncoder, FeatureEncoder
from nearkin.preprocessing.column_types.numeric import NumericEncoder
from nearkin.preprocessing.column_types.target_encoding import LowDiscrepancyEncoder, TargetEncoder, choose_code_lengths
from nearkin.preprocessing.dataset import Dataset
from nearkin.preprocessing.feature_extraction.text import hstack_blocks
from nearkin.preprocessing.transform import StateDict, validate_state

# The power to which each metric raises differences. Cosine is Euclidean distance between unit vectors.
METRIC_POWERS = {"euclidean": 2, "manhattan": 1, "cosine": 2}
MetricName = Literal["euclidean", "manhattan", "cosine"]


class Points(NamedTuple):
    """Encoded rows.

    A missing value or a category that no training row has is equidistant from all of them, so it needs no coordinate.
    It adds an offset to the metric's sum instead. `offsets` has one per row, or is None if all are 0.
    """

    coordinates: Any  # An array; or a CSR matrix, from an exact encoder of texts or sparse rows.
    offsets: np.ndarray | None = None
    power: int = 1

    def add_offsets(self, distances: np.ndarray, row_indices: np.ndarray) -> np.ndarray:
        """Add to `distances` the offsets of their rows, `row_indices`. The order of a row's distances is preserved."""
        if self.offsets is None:
            return distances
        offsets = self.offsets[row_indices]
        return np.where(offsets > 0, (distances**self.power + offsets) ** (1 / self.power), distances)


@dataclass(frozen=True, eq=False)
class Encoder:
    """A `Transform` from a `Dataset` to `Points`, created by `fit_encoder`."""

    metric: str
    encodings: tuple[Encoding, ...]

    def with_date_encoder(self, date_encoder: CyclicalDateEncoder, dataset: Dataset) -> Self:
        """Return an encoder that encodes the dates of `dataset` with `date_encoder`, and not only as day counts."""
        if date_encoder == CyclicalDateEncoder():
            return self
        disabled = date_encoder.get_disabled_columns(dataset)
        encodings = (
            encoding.disable_columns(disabled) if isinstance(encoding, NumericEncoder) else encoding
            for encoding in self.encodings
        )
        return replace(self, encodings=(*encodings, date_encoder))

    def encode(self, dataset: Dataset) -> Points:
        """Return the points of `dataset`, which holds training rows or queries."""
        power = METRIC_POWERS[self.metric]
        blocks, offsets = [], np.zeros(len(dataset))
        for encoding in self.encodings:
            block, block_offsets = encoding.encode(dataset, power)
            blocks.append(block)
            offsets += block_offsets
        coordinates = hstack_blocks(blocks)
        if not coordinates.shape[1]:  # Every column is empty, but a search needs at least one coordinate.
            coordinates = np.zeros((len(dataset), 1))
        return Points(coordinates, offsets if self.metric != "cosine" and np.count_nonzero(offsets) else None, power)

    @cached_property
    def coordinate_to_column(self) -> np.ndarray:
        """The index of the source column of each coordinate."""
        column_indices = np.concatenate([encoding.coordinate_to_column for encoding in self.encodings])
        return column_indices if len(column_indices) else np.zeros(1, np.int64)

    @property
    def coordinate_count(self) -> int:
        """The number of coordinates in a point."""
        return len(self.coordinate_to_column)

    @property
    def initial_weights(self) -> np.ndarray:
        """The weight of each coordinate at the start of metric learning."""
        weights, start = np.ones(self.coordinate_count), 0
        for encoding in self.encodings:
            block = slice(start, start := start + len(encoding.coordinate_to_column))
            if isinstance(encoding, LowDiscrepancyEncoder | TargetEncoder):
                weights[block] = encoding.initial_weights
            if isinstance(encoding, FeatureEncoder):
                encoding.set_initial_weights(weights, self.coordinate_to_column)
        return weights

    def to_dict(self) -> StateDict:
        return {"metric": self.metric} | {encoding.name: encoding.to_dict() for encoding in self.encodings}

    @classmethod
    def from_dict(cls, state: StateDict, dataset: Dataset, /) -> Self:
        validate_state(state["metric"] in METRIC_POWERS, "unknown encoder metric")
        date_encoder = (
            CyclicalDateEncoder.from_dict(state[CyclicalDateEncoder.name], dataset)
            if CyclicalDateEncoder.name in state
            else CyclicalDateEncoder()
        )
        types: list[Any] = _get_encoding_types(dataset)
        types += [encoding for encoding in (LowDiscrepancyEncoder, TargetEncoder) if encoding.name in state]
        encodings = tuple(encoding.from_dict(state[encoding.name], dataset) for encoding in types)
        return cls(state["metric"], encodings).with_date_encoder(date_encoder, dataset)


def fit_encoder(
    dataset: Dataset,
    scale: str,
    metric: str,
    *,
    statistics: DatasetStatistics | None = None,
    keep_constants: bool = False,
    supervision: TargetEncodingContext | None = None,
    compact: bool = False,
    exact: bool = False,
) -> Encoder:
    """Fit the encodings of all columns.

    Parameters
    ----------
    dataset : Dataset
        The training rows; or, with `statistics`, a sample of them whose schema lists all categories.
    scale : {"minmax", "standard", "robust", "quantile", "none"}
        The scaling of numeric columns.
    metric : {"euclidean", "manhattan", "cosine"}
        The metric under which two different categories are at distance 1.
    statistics : DatasetStatistics, optional
        The statistics of all training rows, if those do not fit on one machine.
    keep_constants : bool, optional
        As for `fit_scaler`.
    supervision : TargetEncodingContext, optional
        The target of `dataset`. With it, texts and vectors get a few coordinates that predict the target. Without it,
        they get many that preserve their distances.
    compact : bool, optional
        Whether, if one-hot encoding is too wide, the columns with the most categories get short codes instead and,
        with `supervision`, target encoding.
    exact : bool, optional
        Whether texts and sparse rows keep all their features, in sparse points. Such an encoder cannot be saved.

    Returns
    -------
    Encoder
    """
    level_counts = count_levels(dataset, statistics) if compact else {}
    code_lengths = choose_code_lengths(level_counts, len(dataset.schema))
    settings = EncoderSettings(
        scale=scale,
        statistics=statistics,
        keep_constants=keep_constants,
        context=supervision,
        coded_columns=code_lengths,
    )
    encodings = tuple(
        (ExactFeatureEncoder if exact and encoding is FeatureEncoder else encoding).fit(dataset, settings)
        for encoding in _get_encoding_types(dataset)
    )
    if not code_lengths:
        return Encoder(metric, encodings)
    target_encoder = supervision and TargetEncoder.fit(dataset, code_lengths, supervision)
    code_encoder = LowDiscrepancyEncoder.fit(level_counts, code_lengths)
    return Encoder(metric, (*encodings, code_encoder, *([target_encoder] if target_encoder else [])))


def _get_encoding_types(dataset: Dataset) -> list[type[ColumnEncoding]]:
    """Return the encodings that the columns of `dataset` use, in the order of `COLUMN_TYPES`."""
    encodings = dict.fromkeys(column_type.encoding for column_type in COLUMN_TYPES)
    return [encoding for encoding in encodings if len(dataset.find_encoded_columns(encoding))]
