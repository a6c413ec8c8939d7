import pickle
from pathlib import Path

import numpy as np
import polars as pl
import pytest
from sklearn.metrics import log_loss

from nearkin import AutoKNNClassifier, AutoKNNRegressor, load
from nearkin.inspection.column_profile import get_top_column_names
from nearkin.model.ensemble import Model
from nearkin.model.importance import compute_permutation_importances
from nearkin.preprocessing.dataframes import read_training_dataset
from nearkin.preprocessing.target import build_class_target
from nearkin.report import write_report

FIXED_OPTIONS = {"plain": True, "k": 10, "metric": "euclidean", "scale": "standard", "weights": "uniform"}
OPTION_SETS = [{}, {"cv": 4}, {"plain": True}, {"plain": True, "cv": "loo"}, {"plain": True, "cv": 0.5}, FIXED_OPTIONS]


def make_table(row_count, seed=0):
    rng = np.random.default_rng(seed)
    X = pl.DataFrame(rng.normal(size=(row_count, 3)), ["noise", "minor", "major"])
    return X, (X["minor"] + 3 * X["major"]).to_numpy() + rng.normal(size=row_count)


def compute_reference_importances(loss, X):
    return {name: loss(X.with_columns(X[name].shuffle(seed=1))) - loss(X) for name in X.columns}


def render_report(model, tmp_path):
    write_report(model, tmp_path / "report.html")
    return (tmp_path / "report.html").read_text("utf-8")


@pytest.mark.parametrize("options", OPTION_SETS)
def test_column_importances_match_permutation_on_new_rows(options):
    model, (Q, y) = AutoKNNRegressor(**options).fit(*make_table(1000)), make_table(4000, 1)

    def compute_rmse(queries):
        return np.sqrt(np.mean((model.predict(queries) - y) ** 2))

    assert list(model.column_importances_) == ["major", "minor", "noise"]
    assert model.column_importances_ == pytest.approx(
        compute_reference_importances(compute_rmse, Q), rel=0.15, abs=0.12
    )
    assert model.expected_error_ == pytest.approx(compute_rmse(Q), rel=0.12)


def test_column_importances_detect_predictor_of_rare_class():
    (X, y), (Q, y_true) = make_table(3000), make_table(10_000, 1)
    X, Q = X.drop("minor"), Q.drop("minor")
    rng = np.random.default_rng(2)
    is_rare, y_true = ((values > 3) & (rng.random(len(values)) < 0.35) for values in (y, y_true))
    model = AutoKNNClassifier().fit(X, is_rare)
    expected = compute_reference_importances(
        lambda queries: log_loss(y_true, 0.99 * model.predict_proba(queries) + 0.005), Q
    )
    assert model.column_importances_ == pytest.approx(expected, abs=0.3 * expected["major"])
    assert get_top_column_names(model.model_) == ["major"]


@pytest.mark.parametrize("seed", range(5))
def test_permutation_importances_detect_rare_class_in_small_sample(seed):
    def predict_proba(values):
        p_rare = np.where(values[:, 0] > 1, 0.15, 0.002)
        return np.column_stack([1 - p_rare, p_rare])

    rng = np.random.default_rng(seed)
    X = rng.normal(size=(5000, 30))
    y = rng.random(5000) < predict_proba(X)[:, 1]
    fold = lambda queries: predict_proba(queries.values), np.arange(5000)
    importances = compute_permutation_importances(read_training_dataset(X), build_class_target(y), [fold])
    before, after = (log_loss(y, 0.99 * predict_proba(values) + 0.005) for values in (X, X[::-1]))
    assert importances.is_significant(0) and importances.loss_increases[0] == pytest.approx(
        after - before, abs=3 * importances.standard_errors[0]
    )


@pytest.mark.parametrize("copy_count", [1, 2])
@pytest.mark.parametrize("options", [{}, FIXED_OPTIONS | {"k": 1}])
def test_column_importances_ignore_memorized_noise(options, copy_count):
    X, y = np.random.default_rng(0).normal(size=(300, 5)), np.random.default_rng(1).normal(size=300)
    model = AutoKNNRegressor(**options).fit(np.tile(X, (copy_count, 1)), np.tile(y, copy_count))
    assert max(model.column_importances_.values()) < 0.15 and not get_top_column_names(model.model_)


@pytest.mark.parametrize("options", [{}, {"plain": True}, FIXED_OPTIONS])
def test_column_importances_survive_saving_and_pickling(options, tmp_path):
    model = AutoKNNRegressor(**options).fit(*make_table(200))
    unpickled = pickle.loads(pickle.dumps(model))
    model.save(tmp_path / "m")
    for other in unpickled, load(tmp_path / "m"):
        assert (other.column_importances_, other.expected_error_) == (model.column_importances_, model.expected_error_)


def test_column_importances_are_lazy_and_bounded_for_wide_table(monkeypatch):
    X, query_counts, original_predict = np.random.default_rng(0).normal(size=(400, 600)), [], Model.predict_outputs
    X[:, 417] *= 100
    monkeypatch.setattr(
        Model,
        "predict_outputs",
        lambda model, queries: query_counts.append(len(queries)) or original_predict(model, queries),
    )
    model = AutoKNNRegressor().fit(X, X[:, 417])
    assert not query_counts
    assert next(iter(model.column_importances_)) == model.model_.dataset.names[417]
    assert sum(query_counts) < 10_000 and len(model.column_importances_) < 200


def test_save_computes_importances_but_remove_and_explain_do_not(monkeypatch, tmp_path):
    model, query_counts, original_predict = AutoKNNRegressor().fit(*make_table(1000)), [], Model.predict_outputs
    monkeypatch.setattr(
        Model,
        "predict_outputs",
        lambda model, queries: query_counts.append(len(queries)) or original_predict(model, queries),
    )
    explanation = model.remove(range(0, 1000, 7)).explain(make_table(1)[0])[0]
    text, frame = repr(explanation), explanation.frame()
    assert not query_counts
    model.save(tmp_path / "m")
    assert 0 < sum(query_counts) < 2100 and list(model.column_importances_) == ["major", "minor", "noise"]
    (loaded,) = load(tmp_path / "m").explain(make_table(1)[0])
    assert repr(loaded) == text and loaded.frame().equals(frame)


@pytest.mark.parametrize(
    ("update_rows", "tolerance"),
    [(lambda model: model.partial_fit(*make_table(50, 1)), 0), (lambda model: model.remove(range(50)), 0.1)],
)
def test_error_and_importances_warn_after_rows_change(update_rows, tolerance, tmp_path, caplog):
    before, model = (AutoKNNRegressor().fit(*make_table(200)) for _ in range(2))
    expected = before.column_importances_, before.expected_error_
    assert not caplog.text and "added or removed" not in render_report(before, tmp_path)
    update_rows(model).save(tmp_path / "m")
    model = load(tmp_path / "m")
    assert model.expected_error_ == pytest.approx(expected[1], rel=tolerance, abs=0)
    assert model.column_importances_ == pytest.approx(expected[0], abs=0.6)
    assert "before rows were added or removed" in caplog.text and "added or removed" in render_report(model, tmp_path)


def test_format_1_model_has_error_but_no_importances(tmp_path):
    model = load(Path(__file__).parent / "saved/format-1/blend-of-amounts-from-a-file.nearkin")
    assert model.expected_error_ == model.model_.calibration_set.error.value
    with pytest.raises(AttributeError, match="format 1, fit it again"):
        _ = model.column_importances_
    assert "Which columns count most was not measured" in render_report(model, tmp_path)
