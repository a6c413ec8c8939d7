import dask
import dask.array as da
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
import scipy.sparse
from numpy.testing import assert_allclose, assert_array_equal

import nearkin.dask
from nearkin.dask import AutoKNNClassifier, AutoKNNRegressor


def test_texts_outside_sample_are_searched():
    y = np.arange(300) % 2
    frame = pd.DataFrame(
        {"review": [f"item {n} is {('bad', 'good')[label]} really" for n, label in enumerate(y)], "y": y}
    )
    model = AutoKNNClassifier(sample_rows=100, metric="euclidean", k=5).fit(dd.from_pandas(frame, npartitions=3), "y")
    assert model.predict([["this is good"], ["it is bad"]]).tolist() == [1, 0]
    assert model.score(frame[["review"]], y) > 0.95


def test_fit_rejects_sparse_rows():
    with pytest.raises(ValueError, match="no sparse rows"):
        AutoKNNClassifier().fit(da.ones((9, 2)).map_blocks(scipy.sparse.csr_matrix), np.arange(9) % 2)


def make_frame(row_count=90):
    rng = np.random.default_rng(0)
    vectors, words = rng.normal(size=(row_count, 5)).astype(np.float32), ["red", "fast", "cheap", "old", "soft", "big"]
    reviews = [f"item {n} is really " + " and ".join(rng.choice(words, 3)) for n in range(row_count)]
    return pd.DataFrame({"vector": [*vectors[:-1], None], "review": reviews, "y": (vectors[:, 0] > 0) * 1})


@pytest.mark.parametrize("column", ["vector", "review"])
def test_text_and_vector_columns_with_full_sample_match_local_model(column):
    frame, Q = make_frame()[[column, "y"]], make_frame(100)[[column]][-12:]
    options = {"plain": True, "k": 5, "metric": "euclidean", "scale": "standard", "weights": "distance"}
    with dask.config.set({"dataframe.convert-string": False}):
        model = AutoKNNClassifier(**options).fit(dd.from_pandas(frame, npartitions=3), "y")
        lazy = model.predict_proba(dd.from_pandas(Q, npartitions=2)).compute()
    assert_allclose(lazy, nearkin.AutoKNNClassifier(**options).fit(frame[[column]], frame["y"]).predict_proba(Q))


@pytest.mark.parametrize("plain", [True, False])
def test_texts_and_vectors_outside_sample_are_explained_and_saved(tmp_path, plain):
    frame, Q = make_frame(150), make_frame(160)[["vector", "review"]][::40]
    with dask.config.set({"dataframe.convert-string": False}):
        rows = dd.from_pandas(frame, npartitions=3)
        model = AutoKNNClassifier(sample_rows=80, plain=plain, metric="euclidean", k=5).fit(rows, "y")
    model.save(tmp_path)
    loaded, outputs = nearkin.dask.load(tmp_path), model.predict_proba(Q)
    assert_array_equal(loaded.predict_proba(Q), outputs)
    for explanation, output in zip(loaded.explain(Q), outputs, strict=True):
        assert_allclose(explanation.output, output, atol=1e-9)
        assert explanation.frame()["review"].tolist() == frame["review"][explanation.rows].tolist()
        assert "review" in repr(explanation)


@pytest.mark.parametrize("convert", [np.asarray, list, np.ndarray.tolist, lambda vector: np.tile(vector, 400)])
def test_fit_rejects_stringified_embeddings(convert):
    frame = make_frame()[:-1].assign(vector=lambda rows: [*map(convert, rows["vector"])])
    rows = dd.from_pandas(frame, npartitions=2)
    with pytest.raises(ValueError, match=r"'vector' holds lists of numbers as text.*convert-string"):
        AutoKNNClassifier().fit(rows, "y")
    assert "vector" in AutoKNNClassifier(plain=True, k=1, ignore="vector").fit(rows, "y").left_out_


def test_fit_reads_embeddings_from_parquet(tmp_path):
    frame = make_frame()[["vector", "y"]]
    frame.to_parquet(tmp_path / "rows.parquet")
    with dask.config.set({"dataframe.convert-string": False}):
        model = AutoKNNClassifier(sample_rows=40, plain=True, k=1).fit(dd.read_parquet(tmp_path), "y")
    assert model.score(frame, "y") == 1


def test_regressor_parses_text_targets_with_number_format_of_sample(tmp_path):
    """Alone, the second partition would not show that its comma is a decimal mark."""
    targets = [*np.arange(20) + 0.5, *np.arange(20, 39) + 0.125, np.nan]
    frame = pd.DataFrame(
        {"x": np.arange(40) ** 2, "y": [f"{item} kg".replace(".", ",") for item in targets[:-1]] + ["?"]}
    )
    model = AutoKNNRegressor(plain=True, k=1).fit(dd.from_pandas(frame, npartitions=2), "y")
    model.save(tmp_path)
    for item in model, nearkin.dask.load(tmp_path):
        assert_allclose(item.predict(frame[:-1]), targets[:-1])
        assert item.score(frame[20:], "y") == item.score(dd.from_pandas(frame[20:], npartitions=2), "y") == 1


def test_high_cardinality_categories_are_learned_from_sample():
    rng = np.random.default_rng(0)
    levels = rng.integers(45, size=(1000, 3))
    X = pd.DataFrame(np.char.add("c", levels.astype(str)), columns=[*"abc"])
    y = rng.normal(size=(45, 3))[levels, np.arange(3)].sum(axis=1)
    X.loc[799, "a"] = "rare"
    frame = dd.from_pandas(X[:800].assign(y=y[:800]), npartitions=3)
    model = AutoKNNRegressor(sample_rows=400, metric="manhattan", k=5).fit(frame, "y")
    assert model.score(X[800:], y[800:]) > 0.85
