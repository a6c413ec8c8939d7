import numpy as np
import pytest
from numpy.testing import assert_array_equal
from sklearn import metrics

from nearkin import AutoKNNClassifier, load
from nearkin.metrics.scorers import resolve_scorer
from nearkin.metrics.thresholds import find_best_threshold, predict_classes_out_of_fold
from nearkin.preprocessing.target import Target

FIXED_OPTIONS = {"plain": True, "k": 50, "metric": "euclidean", "scale": "none", "weights": "uniform"}


def make_loans(row_count, seed, signal=1.0):
    rng = np.random.default_rng(seed)
    is_bad = rng.random(row_count) < 0.08
    return rng.normal(size=(row_count, 2)) + signal * is_bad[:, None], np.where(is_bad, "bad", "good")


def test_threshold_is_applied_saved_and_overridable(tmp_path):
    (X, y), (Q, _) = make_loans(500, 0), make_loans(200, 1)
    AutoKNNClassifier(**FIXED_OPTIONS, threshold=0.2).fit(X, y).save(tmp_path / "m")
    model = load(tmp_path / "m")
    bad_neighbor_counts = np.sum(y[np.linalg.norm(Q[:, None] - X, axis=2).argsort()[:, :50]] == "bad", axis=1)
    assert (bad_neighbor_counts == 10).any() and model.threshold_ == 0.2
    assert_array_equal(model.predict(Q) == "bad", bad_neighbor_counts >= 10)
    assert_array_equal(model.predict(Q, threshold=0.1) == "bad", bad_neighbor_counts >= 5)
    assert_array_equal(model.predict(Q, positive="good", threshold=0.9) == "good", bad_neighbor_counts <= 5)
    assert [explanation.prediction for explanation in model.explain(Q)] == model.predict(Q).tolist()
    assert "probability of bad is at least 20%" in str(model.explain(Q[:1])[0])
    assert all(label in labels for label, labels in zip(model.predict(Q), model.predict_set(Q, 0.1), strict=True))


def test_threshold_follows_positive_class_when_rows_change():
    (X, y), (Q, _) = make_loans(300, 0), make_loans(100, 1)
    model = AutoKNNClassifier(**FIXED_OPTIONS, threshold=0.1).fit(X, y)
    before = model.predict(Q)
    assert_array_equal(model.partial_fit([[99, 99]], ["a new first class"]).predict(Q), before)
    assert model.remove(np.flatnonzero(y == "bad")).threshold_ is None and set(model.predict(Q)) == {"good"}


@pytest.mark.parametrize(
    ("options", "classes", "message"),
    [
        ({"threshold": 20}, "ab", "must be a probability"),
        ({"threshold": "high"}, "ab", "must be a probability"),
        ({"positive": "c"}, "ab", "one of a, b"),
        ({"threshold": 0.2}, "abc", "for two classes"),
    ],
)
def test_fit_rejects_invalid_threshold_options(options, classes, message):
    with pytest.raises(ValueError, match=message):
        AutoKNNClassifier(**options).fit(np.arange(12)[:, None], [*classes] * (12 // len(classes)))


@pytest.mark.parametrize(
    ("name", "oracle"),
    [
        ("f1", metrics.f1_score),
        ("f1_macro", lambda *pair: metrics.f1_score(*pair, average="macro")),
        ("balanced_accuracy", metrics.balanced_accuracy_score),
    ],
)
def test_find_best_threshold_matches_exhaustive_search(name, oracle):
    rng = np.random.default_rng(0)
    probabilities = rng.integers(1, 12, 200) / 20
    y_true = Target((rng.random(200) < probabilities**2) * 1, np.arange(2), positive=1)
    threshold = find_best_threshold(probabilities, y_true, resolve_scorer(name, y_true))
    best_value = max(oracle(y_true.values, probabilities >= cutoff) for cutoff in set(probabilities))
    assert oracle(y_true.values, probabilities >= threshold) == pytest.approx(best_value)


@pytest.mark.parametrize("options", [FIXED_OPTIONS, {"plain": True}, {}])
def test_threshold_tuning_improves_score_and_keeps_probabilities_calibrated(options):
    (X, y), (Q, y_true) = make_loans(1000, 0), make_loans(3000, 1)
    model = AutoKNNClassifier(**options, scoring="balanced_accuracy").fit(X, y)
    achieved, expected = (
        metrics.balanced_accuracy_score(y_true, model.predict(Q)),
        model.model_.calibration_set.tuning_score,
    )
    assert achieved > 0.7 and abs(achieved - expected.value) < 3 * expected.standard_error
    assert model.predict_proba(Q)[:, 0].mean() == pytest.approx(0.08, abs=0.025)


def test_predict_classes_out_of_fold_is_unbiased():
    rng, y_true = np.random.default_rng(0), Target((np.arange(100) < 15) * 1, np.arange(2), positive=1)
    scorer, values = resolve_scorer("balanced_accuracy", y_true), []
    for outputs in rng.dirichlet([1, 1], (150, 100)):
        values.append(
            scorer.loss_to_value(scorer.loss(predict_classes_out_of_fold(outputs, y_true, scorer, None), y_true))
        )
    assert np.mean(values) == pytest.approx(0.5, abs=0.02)


def test_tuning_with_fixed_threshold_does_not_favor_fewest_positives():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(600, 1))
    y = np.where(rng.random(600) < 0.04 + 0.2 * (X[:, 0] > 0.5), "Bad", "Good")
    model = AutoKNNClassifier(plain=True, k=[1, 50], weights="uniform", positive="bad", threshold=0.05).fit(X, y)
    assert model.chosen_["k"] == 50
    assert [*model.predict([[1.2]])] == ["Bad"]
