"""Geographic locations: a column of latitudes and a column of longitudes, in degrees."""

from dataclasses import dataclass, replace
from itertools import product
from typing import ClassVar, NamedTuple, Self

import numpy as np
import polars as pl

from nearkin.preprocessing.column_types.base import Column, ColumnEncoding, DatasetLike, EncoderSettings
from nearkin.preprocessing.column_types.numeric import NumberColumn
from nearkin.preprocessing.scaling import Moments, fit_scaler
from nearkin.preprocessing.transform import StateDict, validate_state
from nearkin.search.metrics import map_to_unit_sphere

EARTH_RADIUS_KILOMETERS = 6371.0088  # The mean radius.


class _LocalFrame(NamedTuple):
    """The north-east-up coordinate system of one location, with its origin at the centroid of the training rows."""

    latitude_index: int
    longitude_index: int
    axes: np.ndarray  # One unit vector per row: north, east and up.
    scale: float  # In kilometers. All axes share it, so that distances are isotropic.
    has_indicator: bool  # Whether there is a missing-value indicator.

    def project(self, dataset: DatasetLike) -> np.ndarray:
        """Return the coordinates of the rows of `dataset` in this frame, in kilometers."""
        degrees = dataset.values[:, [self.latitude_index, self.longitude_index]]
        centered = map_to_unit_sphere(np.radians(degrees)) - self.axes[2]
        return EARTH_RADIUS_KILOMETERS * (centered[:, None] * self.axes).sum(axis=2)


@dataclass(frozen=True, eq=False)
class GeoEncoder:
    """An `Encoding` of each location as a 3-D point, which is continuous at the poles and across the date line.

    A location with a missing value is imputed with the centroid, and sets an indicator as in `NumericEncoder`.
    """

    name: ClassVar[str] = "globe"

    frames: tuple[_LocalFrame, ...]

    @classmethod
    def fit(cls, dataset: DatasetLike, settings: EncoderSettings) -> Self:
        return cls(tuple(_fit_frame(dataset, *indices, settings.scale) for indices in find_location_columns(dataset)))

    @property
    def coordinate_to_column(self) -> np.ndarray:
        blocks = [
            [frame.latitude_index, frame.longitude_index, *[frame.latitude_index] * (1 + frame.has_indicator)]
            for frame in self.frames
        ]
        return np.concatenate(blocks)

    def encode(self, dataset: DatasetLike, power: int) -> tuple[np.ndarray, np.ndarray]:
        blocks, offsets = [], np.zeros(len(dataset))
        for frame in self.frames:
            scaled = frame.project(dataset) / frame.scale
            is_missing = np.isnan(scaled[:, 0])
            blocks.append(np.nan_to_num(scaled))
            if frame.has_indicator:
                blocks.append(is_missing[:, None])
            else:
                offsets += is_missing
        return np.hstack(blocks), offsets

    def to_dict(self) -> StateDict:
        return {"frames": [[frame.axes, frame.scale, frame.has_indicator] for frame in self.frames]}

    @classmethod
    def from_dict(cls, state: StateDict, dataset: DatasetLike, /) -> Self:
        frames = tuple(
            _LocalFrame(*indices, axes=np.array(axes, np.float64), scale=float(scale), has_indicator=bool(indicator))
            for indices, (axes, scale, indicator) in zip(find_location_columns(dataset), state["frames"], strict=True)
        )
        for frame in frames:
            validate_state(frame.axes.shape == (3, 3) and (np.abs(frame.axes) < 2).all(), "invalid location axes")
            validate_state(frame.scale > 1e-100, "invalid location scale")
        return cls(frames)


def _fit_frame(dataset: DatasetLike, latitude_index: int, longitude_index: int, scale: str) -> _LocalFrame:
    degrees = dataset.values[:, [latitude_index, longitude_index]]
    is_present = ~np.isnan(degrees).any(axis=1)
    x, y, z = map_to_unit_sphere(np.radians(degrees[is_present])).sum(axis=0)
    latitude, longitude = np.arctan2(z, np.hypot(x, y)), np.arctan2(y, x)
    north = [-np.sin(latitude) * np.cos(longitude), -np.sin(latitude) * np.sin(longitude), np.cos(latitude)]
    east = [-np.sin(longitude), np.cos(longitude), 0]
    up = [np.cos(latitude) * np.cos(longitude), np.cos(latitude) * np.sin(longitude), np.sin(latitude)]
    axes = np.array([north, east, up])
    frame = _LocalFrame(latitude_index, longitude_index, axes=axes, scale=1.0, has_indicator=not is_present.all())
    if not is_present.any():
        return frame
    kilometers = frame.project(dataset)[is_present]
    # Quantile scaling would distort distances. Min-max scaling is linear, and has the same range of 1.
    scales = fit_scaler("minmax" if scale == "quantile" else scale, kilometers, Moments.from_values(kilometers)).scale
    return frame._replace(scale=float(scales[np.isfinite(scales)].max(initial=0)) or 1.0)


@dataclass(frozen=True)
class GeoCoordinateColumn(NumberColumn):
    """The latitude or the longitude of a location. This type is never inferred: the user must request it."""

    kind = "place"
    heading = "Places"
    encoding: ClassVar[type[ColumnEncoding]] = GeoEncoder

    location_index: int = 0  # Among the locations of the table.
    is_longitude: bool = False

    @classmethod
    def accepts(cls, parsed: pl.Series) -> bool:
        return False

    @classmethod
    def from_number_column(cls, column: Column, values: np.ndarray, location_index: int, is_longitude: bool) -> Self:
        """Convert a numeric `column` to a coordinate of the location `location_index`, and validate its `values`."""
        if type(column) is not NumberColumn:
            raise ValueError(f"A location takes two columns of degrees, such as 38.63, and {column.name!r} is not one.")
        return cls(
            column.name,
            format=column.format,
            unit=column.unit,
            location_index=location_index,
            is_longitude=is_longitude,
        )._validate_range(values)

    def to_values(self, parsed: pl.Series) -> tuple[np.ndarray, Self]:
        values, _ = super().to_values(parsed)
        return values, self._validate_range(values)

    def try_fast_conversion(self, cells: object) -> np.ndarray | None:
        if (values := super().try_fast_conversion(cells)) is not None:
            self._validate_range(values)
        return values

    def _validate_range(self, values: np.ndarray) -> Self:
        coordinate, limit = ("longitude", 360) if self.is_longitude else ("latitude", 90)
        if len(out_of_range := values[np.abs(values) > limit]):
            raise ValueError(
                f"The column {self.name!r} holds {out_of_range[0]:g}, but a {coordinate} lies between -{limit} and "
                f"{limit} degrees. Correct it, and check that the latitude is named first."
            )
        return self

    def to_dict(self) -> StateDict:
        return super().to_dict() | {"place": self.location_index, "is_longitude": self.is_longitude}

    @classmethod
    def from_dict(cls, state: StateDict, values: np.ndarray, /) -> Self:
        validate_state(type(state["place"]) is int and type(state["is_longitude"]) is bool, "invalid location column")
        column = replace(
            super().from_dict(state, values), location_index=state["place"], is_longitude=state["is_longitude"]
        )
        return column._validate_range(values)


def find_location_columns(dataset: DatasetLike) -> list[tuple[int, int]]:
    """Return the column indices of the latitude and the longitude of each location in `dataset`."""
    indices = {
        (column.location_index, column.is_longitude): column_index
        for column_index, column in enumerate(dataset.schema)
        if type(column) is GeoCoordinateColumn
    }
    locations = range(len(indices) // 2)
    validate_state(
        indices.keys() == {*product(locations, (False, True))}, "The model is damaged: a location lacks a column."
    )
    return [(indices[location, False], indices[location, True]) for location in locations]
