import dask.array as da
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
import vote_oracle
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.base import clone, is_classifier
from sklearn.exceptions import NotFittedError
from sklearn.utils import get_tags
from sklearn.utils.validation import check_is_fitted

import nearkin
from nearkin.dask import AutoKNNClassifier, AutoKNNRegressor


def make_frame(row_count, seed):
    """Return rows with drift, so that no partition is representative. Only the last have the category "late"."""
    rng, drift = np.random.default_rng(seed), np.linspace(0, 1, row_count)
    frame = pd.DataFrame({"a": rng.normal(size=row_count) + 4 * drift, "b": rng.integers(9, size=row_count) * 100})
    frame["kind"] = np.where(drift > 0.995, "late", rng.choice([*"xyz"], row_count))
    frame["y"] = frame["a"] + (frame["kind"] == "x") * 2 + 0.3 * rng.normal(size=row_count)
    return frame


@pytest.mark.parametrize("ties", ["fair", "first"])
@pytest.mark.parametrize("weights", ["uniform", "distance"])
def test_predictions_with_ties_across_shards_match_oracle(client, ties, weights):
    rng = np.random.default_rng(0)
    X, Q, y = rng.integers(4, size=(150, 2)), rng.integers(5, size=(30, 2)), rng.integers(3, size=150)
    y[0] = 7
    options = {"plain": True, "k": 12, "metric": "manhattan", "scale": "none", "weights": weights, "ties": ties}
    model = AutoKNNClassifier(sample_rows=40, **options).fit(da.from_array(X, ((2, 0, 60, 5, 50, 20, 13), 1)), y)
    labels, probabilities = vote_oracle.classify(X, y, Q, 12, weights, ties, "manhattan")
    assert_allclose(model.predict_proba(Q), probabilities, atol=1e-12)
    assert_array_equal(model.predict(da.from_array(Q, 11)).compute(), labels)


@pytest.mark.parametrize("scale", ["standard", "minmax"])
def test_fit_computes_scales_categories_and_class_weights_from_all_rows(client, scale):
    frame, Q = make_frame(900, 0), make_frame(300, 1).drop(columns="y").replace("z", "new")
    frame["y"] = np.array(["low", "high", None])[(frame["y"] > 4) * 1]
    frame.loc[3::50, "y"] = None
    options = {"plain": True, "k": 7, "metric": "euclidean", "scale": scale, "weights": "distance"}
    options |= {"class_weight": "balanced", "positive": "low", "threshold": 0.1}
    rows = dd.from_pandas(frame, npartitions=7)
    model = AutoKNNClassifier(sample_rows=60, **options).fit(rows.drop(columns="y"), rows["y"])
    local = nearkin.AutoKNNClassifier(**options).fit(frame.drop(columns="y"), frame["y"])
    assert_allclose(model.predict_proba(dd.from_pandas(Q, npartitions=2)).compute(), local.predict_proba(Q), atol=1e-9)
    assert_array_equal(model.predict(Q), local.predict(Q))
    assert model.classes_.tolist() == ["high", "low"]
    assert model.n_samples_fit_ == 882


@pytest.mark.parametrize("estimator_class", [AutoKNNClassifier, AutoKNNRegressor])
def test_default_model_with_full_sample_matches_local_model(client, estimator_class):
    frame, Q = make_frame(700, 0), make_frame(200, 1).drop(columns="y")
    frame.loc[::30, "a"] = np.nan
    frame["y"] = frame["y"] if estimator_class is AutoKNNRegressor else frame["y"] > 2
    model = estimator_class().fit(dd.from_pandas(frame, npartitions=6), "y")
    method = "predict" if estimator_class is AutoKNNRegressor else "predict_proba"
    assert len(model.sample_model_.blend_) > 1
    assert_allclose(getattr(model, method)(Q), getattr(model.sample_model_, method)(Q), atol=1e-8)


def test_predict_uses_rows_outside_sample():
    rng = np.random.default_rng(0)
    X, Q = rng.random((2, 8000, 2))
    y, y_true = (np.sin(20 * rows).prod(axis=1) for rows in (X, Q))
    model = AutoKNNRegressor(sample_rows=500).fit(da.from_array(X, (1000, 2)), da.from_array(y, 777))
    assert (
        np.std(model.predict(Q[:500]) - y_true[:500]) < np.std(model.sample_model_.predict(Q[:500]) - y_true[:500]) / 3
    )


def test_fit_aligns_targets_by_position_and_keeps_categorical_dtype(tmp_path):
    frame = make_frame(120, 0).assign(
        kind=np.arange(120) // 20 * 7 % 11, y=lambda rows: np.where(rows["y"] > 3, "p", "q")
    )
    frame.loc[5, "y"] = "rare"
    for partition in range(3):
        frame[40 * partition : 40 * partition + 40].to_csv(tmp_path / f"{partition}.csv", index=False)
    rows, other = (
        dd.read_csv(tmp_path / "*.csv").astype({"kind": "category"}),
        dd.read_csv(tmp_path / "*.csv", usecols=["y"]),
    )
    options = {"plain": True, "k": 5, "metric": "manhattan", "scale": "minmax", "weights": "distance"}
    options["class_weight"] = {"rare": 5}
    X, Q = frame.drop(columns="y").astype({"kind": "category"}), frame.drop(columns="y").assign(a=2.0)
    expected = nearkin.AutoKNNClassifier(**options).fit(X, frame["y"]).predict_proba(Q)
    for y in rows["y"], other["y"].repartition(npartitions=2), frame["y"], frame["y"].to_numpy():
        model = AutoKNNClassifier(sample_rows=40, **options).fit(rows.drop(columns="y"), y)
        assert_allclose(model.predict_proba(Q), expected, atol=1e-9)


def _reverse_rows(partition):
    return partition[::-1]


@pytest.mark.parametrize(
    "select",
    [
        lambda rows: (rows[["a", "b"]].reset_index(drop=True), rows["y"]),
        lambda rows: (rows[["a", "b"]], rows["y"].reset_index(drop=True)),
        lambda rows: (rows[["a", "b"]].map_partitions(_reverse_rows), rows["y"]),
        lambda rows: (rows[rows["position"] >= 50][["a", "b"]], rows[rows["position"] < 150]["y"]),
        lambda rows: (
            rows[["a", "b"]].map_partitions(lambda partition: partition.set_axis([0] * len(partition))),
            rows["y"],
        ),
    ],
    ids=["X reset", "y reset", "reordered", "partitions of other sizes", "repeated index"],
)
def test_fit_ignores_index_when_aligning_targets(select):
    frame, Q = (
        make_frame(400, 0).assign(position=np.arange(400) // 2, odd=np.arange(400) % 2 == 1),
        make_frame(50, 1)[["a", "b"]],
    )
    rows = dd.from_pandas(frame, npartitions=3)
    X, y = select(rows[rows["odd"]])
    options = {"plain": True, "k": 3, "metric": "euclidean", "scale": "standard", "weights": "distance"}
    expected = nearkin.AutoKNNRegressor(**options).fit(X.compute(), y.compute().to_numpy()).predict(Q)
    assert_allclose(AutoKNNRegressor(**options).fit(X, y).predict(Q), expected)


def test_estimators_support_clone_set_params_and_score():
    frame = make_frame(200, 0).assign(y=lambda rows: rows["y"] > 2)
    rows, options = dd.from_pandas(frame, npartitions=2), {"plain": True, "metric": "euclidean", "scale": "minmax"}
    model = clone(AutoKNNClassifier(sample_rows=500, k=1, **options)).set_params(k=9, weights="uniform").fit(rows, "y")
    assert is_classifier(model)
    assert model.get_params()["sample_rows"] == 500
    assert model.sample_model_.chosen_["k"] == 9
    assert model.score(rows, "y") == model.score(rows, rows["y"]) == model.sample_model_.score(frame, frame["y"])


@pytest.mark.parametrize("estimator_class", [AutoKNNClassifier, AutoKNNRegressor])
def test_estimators_match_local_params_tags_and_feature_names(estimator_class):
    model, local = estimator_class(plain=True, k=1), getattr(nearkin, estimator_class.__name__)(plain=True, k=1)
    assert model.get_params() == {**local.get_params(), "sample_rows": 50_000}
    tags = get_tags(local)
    tags.input_tags.sparse = False  # The Dask estimators reject sparse rows.
    tags.transformer_tags = None  # They have no `transform`.
    assert get_tags(model) == tags
    for operation in check_is_fitted, lambda model: model.predict([[0]]):
        with pytest.raises(NotFittedError):
            operation(model)
    check_is_fitted(model.fit(dd.from_pandas(make_frame(40, 0).round(), npartitions=2), "y"))
    assert model.n_features_in_ == 3
    assert model.feature_names_in_.tolist() == ["a", "b", "kind"]


def test_failed_shard_build_keeps_previous_model(monkeypatch):
    X = da.arange(40, chunks=20).reshape(-1, 1)
    model = AutoKNNClassifier(plain=True, k=1).fit(X, np.repeat(["a", "b"], 20))
    monkeypatch.setattr("nearkin.dask.source._build_model_shard", lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        model.fit(X, np.repeat(["x", "y"], 20))
    assert model.predict([[0], [39]]).tolist() == model.sample_model_.classes_.tolist() == ["a", "b"]


@pytest.mark.parametrize(
    "labels", [["low", "high", "NA", "NA"], ["US", "NA", "low", "high"], ["US", "UK", "NA", "NA"]], ids=str
)
def test_na_label_is_parsed_consistently_across_partitions(labels):
    X, y = np.arange(40.0).reshape(-1, 1), np.repeat(labels, 10)
    model = AutoKNNClassifier(plain=True, k=1).fit(da.from_array(X, 20), y)
    assert_array_equal(model.predict(X), nearkin.AutoKNNClassifier(plain=True, k=1).fit(X, y).predict(X))


def test_fit_rejects_x_and_y_of_different_lengths():
    rows = dd.from_pandas(make_frame(100, 0), npartitions=2)
    with pytest.raises(ValueError, match="Give one target for each row"):
        AutoKNNRegressor().fit(rows[rows["a"] > 2][["a", "b"]], rows["y"])


def test_fit_keeps_targets_aligned_when_row_order_differs_between_reads():
    rng, frame = np.random.default_rng(0), make_frame(200, 0)
    rows = dd.from_pandas(frame, npartitions=2).map_partitions(
        lambda partition: partition.iloc[rng.permutation(len(partition))]
    )
    model = AutoKNNRegressor(plain=True, k=1).fit(rows[["a", "b"]].reset_index(drop=True), rows["y"])
    assert_allclose(model.predict(frame[["a", "b"]]), frame["y"])
    assert model.score(rows, "y") == model.score(rows[["a", "b"]], rows["y"], rows["b"]) == pytest.approx(1)


def test_later_queries_use_temporal_ensemble(client, tmp_path):
    days = np.arange(230)
    frame = pd.DataFrame({"day": pd.Timestamp("2023-01-02") + pd.to_timedelta(days, "D")})
    y = 5 * (days % 7 >= 5) + np.cumsum(np.random.default_rng(0).normal(size=230))
    rows, options = dd.from_pandas(frame[:200].assign(y=y[:200]), npartitions=3), {"weights": "inverse-square"}
    model, local = (
        AutoKNNRegressor(**options).fit(rows, "y"),
        nearkin.AutoKNNRegressor(**options).fit(frame[:200], y[:200]),
    )
    assert len(local.model_.scenarios) == 2
    for queries in frame[::-7], frame[:5], frame[-5:]:
        assert_allclose(model.predict(queries), local.predict(queries), atol=1e-6)
    model.save(tmp_path)
    pairs = zip(nearkin.dask.load(tmp_path).explain(frame[::45]), local.explain(frame[::45]), strict=True)
    for actual, expected in pairs:
        assert (actual.later, actual.far) == (expected.later, expected.far)
        assert actual.weights @ y[actual.rows] == pytest.approx(expected.prediction)
    distributed_predictions = nearkin.dask.predict(local, dd.from_pandas(frame, npartitions=2)).compute()
    assert_allclose(distributed_predictions, local.predict(frame))
    sampled_model = AutoKNNRegressor(sample_rows=90, **options).fit(rows, "y")
    assert (
        sampled_model._model.scenarios[1].conditions[0].last_date == local.model_.scenarios[1].conditions[0].last_date
    )


def test_predict_accepts_single_row_as_dict_or_series():
    frame = pd.DataFrame({"size": np.arange(40) * 1.5, "color": ["red", "blue"] * 20, "y": np.arange(40) // 20})
    options = {"plain": True, "k": 1, "metric": "euclidean", "scale": "standard", "weights": "uniform"}
    model = AutoKNNClassifier(**options).fit(dd.from_pandas(frame, npartitions=2), "y")
    assert model.predict(frame.iloc[30]).tolist() == model.predict({"color": "red", "size": 50}).tolist() == [1]
    assert model.predict(frame[::25].to_dict("records")).tolist() == [0, 1]
    assert model.score(frame.iloc[30], "y") == 1
