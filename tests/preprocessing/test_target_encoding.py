"""Low-discrepancy codes and target encoding, which replace one-hot encoding in a table with many categories."""

import numpy as np
import polars as pl
import pytest
from scipy.spatial.distance import cdist, pdist

import nearkin
from nearkin import AutoKNNClassifier, AutoKNNRegressor
from nearkin.preprocessing.column_types.base import TargetEncodingContext
from nearkin.preprocessing.column_types.target_encoding import TargetEncoder, choose_code_lengths
from nearkin.preprocessing.dataset import Dataset
from nearkin.preprocessing.encoder import fit_encoder
from nearkin.preprocessing.target import build_numeric_target


def make_additive_table(row_count, column_count=4, category_count=33):
    rng = np.random.default_rng(0)
    levels = rng.integers(category_count, size=(row_count, column_count))
    effects = rng.normal(size=(category_count, column_count))[levels, np.arange(column_count)]
    return pl.DataFrame(np.char.add("c", levels.astype(str))), effects.sum(axis=1) + 0.2 * rng.normal(size=row_count)


X, y = make_additive_table(800)


def make_dataset(table) -> Dataset:
    return AutoKNNRegressor(plain=True, k=1).fit(table, np.arange(len(table)) % 7).model_.dataset


@pytest.fixture(scope="module")
def model():
    return AutoKNNRegressor().fit(X[:600], y[:600])


@pytest.mark.parametrize(
    ("cardinalities", "expected"),
    [
        ([60, 60, 4], {}),
        ([20, 60, 59, 4], {1: 4, 2: 4}),
        ([60] * 10, dict.fromkeys(range(10), 2)),
        ([60] * 100, dict.fromkeys(range(100), 1)),
        ([3] * 40 + [500], {40: 4}),
        ([2] * 50 + [20] * 5, {}),
    ],
)
def test_choose_code_lengths_selects_highest_cardinality_columns(cardinalities, expected):
    level_counts = {index: np.append(np.ones(cardinality), 0) for index, cardinality in enumerate(cardinalities)}
    assert choose_code_lengths(level_counts, len(cardinalities)) == expected


@pytest.mark.parametrize(
    ("metric", "scipy_metric", "power"), [("manhattan", "cityblock", 1), ("euclidean", "sqeuclidean", 2)]
)
def test_codes_of_seen_and_unseen_categories_have_mean_distance_one(metric, scipy_metric, power):
    table = pl.DataFrame({name: [f"c{row % 200}" for row in range(1000)] for name in "ab"})
    dataset = make_dataset(table).take(np.arange(201))
    encoder = fit_encoder(dataset, "standard", metric, compact=True)
    codes = encoder.encode(dataset).coordinates[:200, :4]
    assert pdist(codes, scipy_metric).min() > 0
    assert pdist(codes, scipy_metric).mean() == pytest.approx(1, abs=0.02)
    dataset.values[0, 0] = 200
    unseen = encoder.encode(dataset.take(np.arange(1)))
    assert unseen.power == power
    mean_distance = cdist(unseen.coordinates[:, :4], codes, scipy_metric).mean() + unseen.offsets[0]
    assert mean_distance == pytest.approx(1, abs=0.02)


def test_target_encoder_does_not_leak_a_target_into_its_own_row():
    dataset, perturbed = make_dataset(X), y.copy()
    perturbed[0] += 3
    before, after = (
        TargetEncoder.fit(
            dataset, dict.fromkeys(range(4), 1), TargetEncodingContext(build_numeric_target(values))
        ).encode(dataset, 1)[0]
        for values in (np.append(y[:-1], 20), np.append(perturbed[:-1], 20))
    )
    differences = np.abs(after - before)[:, -1]
    assert differences[0] < 0.1 * differences.max()


def test_target_encoder_fit_returns_none_for_noise():
    noise = build_numeric_target(np.random.default_rng(1).normal(size=len(X)))
    assert TargetEncoder.fit(make_dataset(X), dict.fromkeys(range(4), 1), TargetEncodingContext(noise)) is None


def test_fit_learns_additive_effects_in_few_coordinates(model: AutoKNNRegressor):
    assert max(member.encoder.coordinate_count for member in model.model_.members) <= 21
    assert np.sqrt(np.mean((model.predict(X[600:]) - y[600:]) ** 2)) < 0.2 * y.std()


def test_plain_fit_keeps_one_hot_encoding():
    assert AutoKNNRegressor(plain=True, k=3).fit(X, y).model_.members[0].encoder.coordinate_count == 132


def test_predict_is_unchanged_by_batching_saving_and_row_updates(model, tmp_path):
    queries = pl.concat([X[590:610], X[:2].with_columns(column_0=pl.Series(["new", None]))])
    expected = model.predict(queries)
    np.testing.assert_allclose(expected, [model.predict(queries[row])[0] for row in range(len(queries))])
    model.save(tmp_path / "model.knn")
    loaded = nearkin.load(tmp_path / "model.knn")
    np.testing.assert_array_equal(loaded.predict(queries), expected)
    loaded.partial_fit(queries[-2:], y[:2]).remove([600, 601])
    np.testing.assert_allclose(loaded.predict(queries), expected)
    assert "column_0" in str(loaded.explain(queries[-2:])[0])


def test_target_encoder_supports_multiclass_targets(tmp_path):
    labels = np.digitize(y, np.quantile(y, np.linspace(0, 1, 11)[1:-1]))
    model = AutoKNNClassifier().fit(X[:600], labels[:600])
    assert model.score(X[600:], labels[600:]) > 0.2
    model.save(tmp_path / "model.knn")
    np.testing.assert_array_equal(nearkin.load(tmp_path / "model.knn").predict_proba(X), model.predict_proba(X))
