import dask.array as da
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import nearkin
from nearkin.dask import AutoKNNClassifier, AutoKNNRegressor

OPTIONS = {"plain": True, "k": 5, "metric": "euclidean", "scale": "standard", "weights": "distance"}


def make_frame():
    """Return rows where one partition has weight 0, and a class, a category and a range that no other has."""
    rng = np.random.default_rng(0)
    frame = pd.DataFrame({"a": rng.normal(size=120).round(1), "kind": rng.choice([*"xyz"], 120)})
    frame["y"], frame["w"] = (frame["a"] + rng.normal(size=120) > 0.5) * 1, rng.integers(4, size=120) * 0.7
    frame.loc[30:59] = [50.0, "none", 2, 0.0]
    return frame


@pytest.mark.parametrize(
    "make_arguments",
    [
        lambda rows: (rows, "y", "w"),
        lambda rows: (rows[["a", "kind"]], rows["y"], rows["w"]),
        lambda rows: (rows.drop(columns="y"), rows["y"], "w"),
        lambda rows: (rows.drop(columns="w"), "y", da.from_array(make_frame()["w"].to_numpy(), 7)),
        lambda rows: (rows[["a", "kind"]], rows["y"], dd.from_pandas(make_frame()["w"], npartitions=4)),
        lambda rows: (rows[["a", "kind"]], rows["y"].repartition(npartitions=3), make_frame()["w"].tolist()),
    ],
)
@pytest.mark.parametrize("estimator_class", [AutoKNNClassifier, AutoKNNRegressor])
def test_sample_weight_matches_local_estimator(estimator_class, make_arguments):
    frame = make_frame()
    X, options = (
        frame[["a", "kind"]],
        OPTIONS | ({"class_weight": "balanced"} if estimator_class is AutoKNNClassifier else {}),
    )
    Q, arguments = X.assign(a=X["a"] + 0.03), make_arguments(dd.from_pandas(frame, npartitions=4))
    model = estimator_class(sample_rows=30, **options).fit(*arguments)
    local = getattr(nearkin, estimator_class.__name__)(**options).fit(X, frame["y"], frame["w"])
    method = "predict" if estimator_class is AutoKNNRegressor else "predict_proba"
    assert_allclose(getattr(model, method)(Q), getattr(local, method)(Q), atol=1e-9)
    assert model.n_samples_fit_ == (frame["w"] > 0).sum()
    assert model.feature_names_in_.tolist() == ["a", "kind"]
    assert model.score(*arguments) == pytest.approx(local.score(X, frame["y"], frame["w"]))


def test_tuning_sample_excludes_zero_weight_rows():
    X, weights = da.arange(4000, chunks=1000).reshape(-1, 1), np.arange(4000) % 200 == 0
    model = AutoKNNRegressor(sample_rows=20, **OPTIONS).fit(X, X[:, 0], weights)
    assert len(model.sample_model_.model_.dataset) == 20
    assert AutoKNNRegressor(**OPTIONS).fit(X, X[:, 0], 2.0).n_samples_fit_ == 4000


@pytest.mark.parametrize(
    ("weights", "message"),
    [
        (np.zeros(120), "Every sample_weight is zero"),
        (np.append(np.ones(119), -1), "none negative. See rows 90 to 119"),
        (np.append(np.nan, np.ones(119)), "finite"),
        ("kind", "finite numbers"),
        (np.ones(5), "one weight for each row"),
        ("mass", "no column 'mass'"),
    ],
)
def test_fit_rejects_invalid_sample_weight(weights, message):
    with pytest.raises(ValueError, match=message):
        AutoKNNRegressor(**OPTIONS).fit(dd.from_pandas(make_frame(), npartitions=4), "y", weights)


@pytest.mark.parametrize(
    "select",
    [
        lambda rows, _: (rows[["a", "b"]], rows["y"]),
        lambda rows, read: (rows[["a", "b"]], read(columns=["y"])["y"]),
        lambda rows, _: (rows.set_index("position")[["a", "b"]], rows["y"]),
        lambda rows, _: (rows[["a", "b"]].repartition(npartitions=2).repartition(npartitions=6), rows["y"]),
        lambda rows, _: (rows[["a", "b"]] + 0 * rows["a"].mean(), rows["y"]),
        lambda rows, _: ((shuffled := rows.shuffle("c"))[["a", "b"]], shuffled["y"]),
    ],
    ids=["one frame", "two frames", "sorted", "repartitioned", "with a mean", "shuffled"],
)
def test_targets_stay_aligned_when_dask_merges_narrow_parquet_files(tmp_path, select):
    frame = pd.DataFrame(np.random.default_rng(0).random((60, 12)), columns=[*"abycdefghijk"]).assign(
        position=range(60)
    )
    dd.from_pandas(frame, npartitions=6).to_parquet(tmp_path)
    X, y = select(dd.read_parquet(tmp_path), lambda **options: dd.read_parquet(tmp_path, **options))
    assert_allclose(AutoKNNRegressor(**OPTIONS).fit(X, y).predict(frame[["a", "b"]]), frame["y"])
