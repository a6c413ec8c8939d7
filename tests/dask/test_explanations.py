import dask.array as da
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import nearkin
from nearkin.dask import AutoKNNClassifier, AutoKNNRegressor

PLAIN_OPTIONS = {"plain": True, "k": 4, "metric": "euclidean", "scale": "standard", "weights": "distance"}


def make_frame(row_count):
    rng = np.random.default_rng(0)
    frame = pd.DataFrame({"a": rng.integers(12, size=row_count) / 2, "kind": rng.choice([*"xyz"], row_count)})
    frame["y"], frame["w"] = frame["a"] + rng.normal(size=row_count), rng.integers(4, size=row_count)
    frame.loc[row_count - 1, ["kind", "w"]] = ["rare", 1]
    return frame


@pytest.mark.parametrize("ties", ["fair", "first"])
@pytest.mark.parametrize("id_source", ["none", "column", "index"])
def test_explain_matches_local_estimator(ties, id_source):
    frame = make_frame(150).assign(y=lambda rows: np.where(rows["y"] > 3, "high", "low"))
    if id_source != "none":
        frame["customer_id"] = [f"C{number:03}" for number in range(150)]
        frame = frame.set_index("customer_id") if id_source == "index" else frame
    X, options = frame.drop(columns=["y", "w"]), PLAIN_OPTIONS | {"ties": ties, "class_weight": "balanced"}
    Q = pd.DataFrame({"a": [0.2, 3.1, 90, 5], "kind": ["x", "rare", "y", "new"]})
    model = AutoKNNClassifier(sample_rows=70, **options).fit(dd.from_pandas(frame, npartitions=4), "y", "w")
    local = nearkin.AutoKNNClassifier(**options).fit(X, frame["y"], frame["w"])
    for actual, expected in zip(model.explain(dd.from_pandas(Q, npartitions=2)), local.explain(Q), strict=True):
        pd.testing.assert_frame_equal(actual.frame(), expected.frame())
        assert ("id" in actual.frame()) == (id_source != "none")
        assert actual.ids.tolist() == expected.ids.tolist()
        assert repr(actual) == repr(expected)
        assert actual.remoteness == pytest.approx(expected.remoteness)
        assert actual.far == expected.far
        assert "<table" in actual._repr_html_()
    assert model.explain(Q[:0]) == []


@pytest.mark.parametrize("estimator_class", [AutoKNNClassifier, AutoKNNRegressor])
def test_explanation_weights_reproduce_ensemble_prediction(estimator_class):
    frame = make_frame(300).assign(b=np.random.default_rng(1).normal(size=300))
    if estimator_class is AutoKNNClassifier:
        frame["y"] = np.where(np.arange(300) == 250, 9, frame["y"] > 3)
    options = {"sample_rows": 120, "k": [3, 12], "weights": ["linear", "gaussian"]}
    model = estimator_class(**options).fit(dd.from_pandas(frame, npartitions=20), "y", "w")
    Q = frame[:3].assign(a=[-3, 2.2, 9])
    outputs = model.predict(Q) if estimator_class is AutoKNNRegressor else model.predict_proba(Q)
    for explanation, output in zip(model.explain(Q), outputs, strict=True):
        targets = frame["y"].to_numpy()[explanation.rows]
        assert_array_equal(explanation.targets, targets)
        outputs = targets if estimator_class is AutoKNNRegressor else targets[:, None] == model.classes_
        assert_allclose(explanation.weights @ outputs, output, atol=1e-9)
        assert_allclose(explanation.frame()["b"], frame["b"][explanation.rows])


def test_training_row_outside_reference_sample_is_not_novel(monkeypatch):
    monkeypatch.setattr("nearkin.dask.source.REFERENCE_SAMPLE_ROWS", 100)
    X = np.random.default_rng(0).random((2000, 2))
    X[[700, 800, 900]] = [[20, 20], [40, 40], [60, 60]]
    model = AutoKNNRegressor(sample_rows=50, **PLAIN_OPTIONS).fit(da.from_array(X, 500), X[:, 0])
    training_row, between, beyond = model.explain([[40, 40], [30, 5], [500, 1]])
    assert training_row.rows.tolist() == [800]
    assert not training_row.far
    assert not training_row.outside
    assert between.far
    assert not between.outside
    assert beyond.far
    assert len(beyond.outside) == 1


def test_index_that_restarts_per_partition_is_not_used_as_ids():
    rows = dd.from_pandas(make_frame(60).assign(a=np.arange(60) ** 1.5), npartitions=3).reset_index(drop=True)
    (explanation,) = AutoKNNRegressor(**PLAIN_OPTIONS).fit(rows[["a", "y"]], "y").explain({"a": 49**1.5})
    assert explanation.ids.tolist() == explanation.rows.tolist() == [49]
