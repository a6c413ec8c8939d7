"""`kneighbors` and `transform`, of the supervised and unsupervised Auto estimators."""

import pickle
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import scipy.sparse
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.metrics import pairwise_distances
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from nearkin import AutoKNNClassifier, AutoKNNRegressor, AutoNeighbors, load

COMPANY_NAMES = [
    "Acme Trading Ltd",
    "Globex Corporation",
    "Initech",
    "Smith, John",
    "Smith & Sons",
    "J. R. Ewing Oil",
    "北京烤鸭店",
]


def make_table(row_count=60):
    rng = np.random.default_rng(0)
    X = pd.DataFrame({"size": rng.normal(size=row_count), "cost": rng.normal(size=row_count) * 1000})
    X["color"] = rng.choice(["red", "green", "blue"], row_count)
    X["note"] = [" ".join(rng.choice(" ".join(COMPANY_NAMES).split(), 4)) for _ in range(row_count)]
    X.loc[3, "cost"] = X.loc[4, "note"] = None
    queries = X[:6].assign(color=["pink", None, *X["color"][2:6]], size=[0, 1, None, 2, 3, 4])
    queries.loc[[0, 5], "note"] = "quite new words", "?!"
    return X, X["size"] + (X["color"] == "red"), queries


def assert_distances_match_transform(model, X, queries, row_numbers=None):
    points, row_numbers = model.transform(X), np.arange(len(X)) if row_numbers is None else row_numbers
    for query_rows in queries, None:
        expected = pairwise_distances(
            model.transform(X if query_rows is None else query_rows), points, model.effective_metric_
        )
        if query_rows is None:
            np.fill_diagonal(expected, np.inf)
        distances, rows = model.kneighbors(query_rows, 4)
        assert_allclose(distances, np.sort(expected)[:, :4], atol=1e-6)
        assert_allclose(distances, np.take_along_axis(expected, np.searchsorted(row_numbers, rows), 1), atol=1e-6)
    assert len(model.get_feature_names_out()) == points.shape[1]


@pytest.mark.parametrize("metric", ["euclidean", "manhattan", "cosine"])
@pytest.mark.parametrize("ignore", [None, "note"])
def test_auto_neighbors_distances_match_transform(metric, ignore):
    X, _, queries = make_table()
    model = pickle.loads(pickle.dumps(AutoNeighbors(metric=metric, ignore=ignore).fit(X)))
    assert_distances_match_transform(model, X, queries)


@pytest.mark.parametrize("options", [{}, {"plain": True, "k": 3, "scale": "standard", "metric": "euclidean"}])
def test_supervised_distances_match_transform_after_remove_and_save(options, tmp_path):
    X, y, queries = make_table(240)
    y[7] = None
    model = AutoKNNRegressor(**options).fit(X, y).remove([0, 9])
    model.save(tmp_path / "m")
    row_numbers = np.delete(np.arange(240), [0, 7, 9])
    for estimator in model, load(tmp_path / "m"):
        assert_distances_match_transform(estimator, X.iloc[row_numbers], queries, row_numbers)
    assert_array_equal(model.kneighbors(X.iloc[100], 1), [[[0]], [[100]]])


def test_learned_metric_ignores_noise_columns():
    X = np.random.default_rng(0).normal(size=(300, 8))
    y = X[:, 0] > 0
    learned, unlearned = (
        y[estimator.fit(X, y).kneighbors()[1]] == y[:, None] for estimator in (AutoKNNClassifier(), AutoNeighbors())
    )
    assert learned.mean() > 0.95 > 0.85 > unlearned.mean()


def test_kneighbors_does_not_leak_training_targets():
    rng = np.random.default_rng(0)
    X = pd.DataFrame({name: rng.integers(90, size=300) for name in "abc"})
    y = rng.integers(2, size=300)
    rows = AutoKNNClassifier(categorical=[*"abc"]).fit(X, y).kneighbors(return_distance=False)
    assert (y[rows] == y[:, None]).mean() < 0.62


@pytest.mark.parametrize("path", sorted((Path(__file__).parents[1] / "model/saved/format-1").glob("*.nearkin")))
def test_kneighbors_supports_format_1_model(path):
    model = load(path)
    distances, rows = model.kneighbors(n_neighbors=2)
    row_numbers = model.model_.row_metadata.numbers
    assert np.isin(rows, row_numbers).all()
    assert (rows != row_numbers[:, None]).all()
    assert (np.diff(distances) >= 0).all()


def test_pipeline_supports_pandas_output():
    X, y, _ = make_table()
    X = X[["size"]].set_axis(range(100, 160))
    pipeline = make_pipeline(StandardScaler(), AutoKNNRegressor(plain=True, k=1)).set_output(transform="pandas")
    assert_allclose(pipeline.fit(X, y).predict(X), y)
    assert pipeline.transform(X).index.equals(X.index)


def test_default_scale_standardizes_unless_many_columns_share_a_range():
    X = np.random.default_rng(0).normal(size=(50, 40))
    assert_allclose(AutoNeighbors().fit_transform(X)[:, :-1], X)
    for unequal_ranges in X[:, :5], X * np.arange(1, 41) ** 2:
        assert_allclose(
            AutoNeighbors().fit_transform(unequal_ranges)[:, :-1], StandardScaler().fit_transform(unequal_ranges)
        )


def test_kneighbors_preserves_sparse_distances():
    X = scipy.sparse.random_array((30, 5000), density=0.01, format="csr", rng=0)
    assert_allclose(AutoNeighbors().fit(X).kneighbors(X, 3)[0], np.sort(pairwise_distances(X))[:, :3], atol=1e-5)


@pytest.mark.parametrize("metric", ["euclidean", "manhattan", "cosine"])
def test_kneighbors_matches_misspelled_names(metric):
    misspelled = [
        "ACME TRDG. LIMITED",
        "globx corp.",
        "Intiech",
        "John Smith",
        "smith and sons",
        "Ewing Oil JR",
        "北京烤鸭",
    ]
    model = AutoNeighbors(metric=metric).fit(pd.DataFrame({"name": COMPANY_NAMES}))
    assert model.kneighbors(pd.DataFrame({"name": misspelled}), 1)[1].ravel().tolist() == [*range(7)]


def test_categorical_column_breaks_ties_without_outweighing_text():
    X = pd.DataFrame(
        {"name": ["Acme Ltd", *COMPANY_NAMES[1:4], "Acme Ltd"], "city": ["Oslo", "Rome", "Rome", "Lima", "Lima"]}
    )
    queries = pd.DataFrame({"name": ["acme", "Initec"], "city": ["Lima", "Oslo"]})
    assert AutoNeighbors(text="name").fit(X).kneighbors(queries, 1)[1].ravel().tolist() == [4, 2]


@pytest.mark.parametrize("power", [1, 2])
def test_disjoint_and_missing_texts_have_distance_2(power):
    model = AutoNeighbors(metric=["manhattan", "euclidean"][power - 1], text=0).fit([["abc"], ["de fgh"], [None]])
    assert_allclose(model.kneighbors(n_neighbors=2)[0], 2)
    assert_allclose(model.kneighbors([["xyz"]], 3)[0], 2)


@pytest.mark.parametrize("options", [{"metric": "taxi"}, {"scale": "big"}, {"engine": "fast"}, {"use": "nothing"}])
def test_fit_rejects_invalid_options(options):
    with pytest.raises(ValueError, match=repr(*options.values())):
        AutoNeighbors(**options).fit(make_table()[0])
