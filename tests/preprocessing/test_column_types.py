"""The column type interfaces. A new type needs only its own classes and an entry in `COLUMN_TYPES`."""

from dataclasses import dataclass
from datetime import date, time

import numpy as np
import polars as pl
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from nearkin import AutoKNNRegressor, load
from nearkin.preprocessing.column_types import COLUMN_TYPES, Column
from nearkin.preprocessing.column_types.base import ColumnEncoding, DatasetLike, DatasetStatistics
from nearkin.preprocessing.dataframes import read_query_dataset, read_training_dataset
from nearkin.preprocessing.encoder import Encoder, fit_encoder
from nearkin.preprocessing.scaling import SCALES

BEARINGS = ["N", "NE", "E", "SE", "S", "SW", "W", "NW"]


@dataclass(frozen=True)
class AngleEncoder(ColumnEncoding):
    name = "angle"
    column_indices: np.ndarray

    @classmethod
    def fit(cls, dataset: DatasetLike, settings):
        return cls(dataset.find_encoded_columns(cls))

    @property
    def coordinate_to_column(self):
        return np.repeat(self.column_indices, 2)

    def encode(self, dataset: DatasetLike, power):
        return np.sin(
            np.radians(
                dataset.values[:, self.coordinate_to_column] + np.resize([0, 90], len(self.coordinate_to_column))
            )
        ), 0.0

    def to_dict(self):
        return {}

    @classmethod
    def from_dict(cls, state, dataset):
        return cls.fit(dataset, None)


class BearingColumn(Column):
    kind, heading, encoding = "bearing", "Bearings", AngleEncoder

    @classmethod
    def accepts(cls, parsed):
        return parsed.dtype == pl.String and parsed.is_in(BEARINGS).all()

    def to_values(self, parsed):
        return np.array([45.0 * BEARINGS.index(cell) for cell in parsed]), self

    def decode_values(self, values, training_values):
        return pl.Series([BEARINGS[int(value // 45)] for value in values])


@pytest.fixture
def registered_bearing_type():
    COLUMN_TYPES.append(BearingColumn)
    yield
    COLUMN_TYPES.remove(BearingColumn)


def test_new_column_type_supports_fit_save_and_explain(registered_bearing_type, tmp_path):
    frame = pl.DataFrame({"wind": ["N", "E", "S", "SW"], "shop": ["a", "b", "a", "a"]})
    AutoKNNRegressor(k=1, plain=True).fit(frame, [0, 1, 2, 3]).save(tmp_path / "model")
    model, query = load(tmp_path / "model"), [["NW", "a"]]
    assert model.predict(query) == [0]
    assert model.explain(query)[0].frame()["wind"].to_list() == ["N"]
    dataset = read_training_dataset(frame)
    encoder = fit_encoder(dataset, "standard", "euclidean")
    assert Encoder.from_dict(encoder.to_dict(), dataset).coordinate_to_column.tolist() == [1, 1, 0, 0]


@pytest.mark.parametrize("scale", SCALES)
def test_fit_encoder_with_merged_statistics_matches_fit_on_all_rows(scale):
    rng = np.random.default_rng(0)
    frame = pl.DataFrame({"x": [*rng.normal(size=59), None], "color": rng.choice(["red", "blue", "green"], 60)})
    dataset = read_training_dataset(frame)
    statistics = DatasetStatistics.from_dataset(dataset.take(slice(25))).merge(
        DatasetStatistics.from_dataset(dataset.take(slice(25, None)))
    )
    sample = dataset.take(slice(10)) if scale in ("standard", "minmax") else dataset
    actual = fit_encoder(sample, scale, "euclidean", statistics=statistics).encode(dataset).coordinates
    expected = fit_encoder(dataset, scale, "euclidean").encode(dataset).coordinates
    assert_allclose(actual[:-1], expected[:-1], atol=1e-12)
    assert_array_equal(actual[:, 1], np.arange(60) == 59)


@pytest.mark.parametrize("cells", [[time(9), time(17)], [date(2024, 1, 31), date(2024, 2, 1)]])
def test_date_column_rejects_mixing_dates_and_times_of_day(cells):
    dataset = read_training_dataset(pl.DataFrame({"when": cells}))
    with pytest.raises(ValueError, match="but the training rows hold"):
        read_query_dataset([["2024-01-31" if isinstance(cells[0], time) else "09:30"]], dataset)
