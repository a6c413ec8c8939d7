import numpy as np
import pytest
from numpy.testing import assert_array_equal

from nearkin import AutoKNNClassifier, AutoKNNRegressor, load
from nearkin.model.conformal import CalibrationSet
from nearkin.preprocessing.target import build_numeric_target

FIXED_OPTIONS = {"plain": True, "k": 5, "metric": "euclidean", "scale": "none", "weights": "distance"}
OPTION_SETS = [{}, {"plain": True}, {"plain": True, "cv": "loo"}, {"plain": True, "cv": 0.5}, FIXED_OPTIONS]


def make_heteroscedastic_data(row_count, seed):
    rng = np.random.default_rng(seed)
    X = rng.random((row_count, 3))
    return X, 2 * X[:, 1] + (0.1 + 2 * X[:, 0]) * rng.normal(size=row_count)


def compute_coverage(bounds, y):
    return np.mean((bounds[:, 0] <= y) & (y <= bounds[:, 1]))


@pytest.mark.parametrize("options", OPTION_SETS)
def test_predict_interval_reaches_level_and_widens_with_noise(options, tmp_path):
    model, (Q, y) = (
        AutoKNNRegressor(**options).fit(*make_heteroscedastic_data(1500, 0)),
        make_heteroscedastic_data(4000, 1),
    )
    bounds = model.predict_interval(Q, 0.9)
    widths = np.diff(bounds)[:, 0]
    assert (
        0.87 < compute_coverage(bounds, y) < 0.93 and 0.45 < compute_coverage(model.predict_interval(Q, 0.5), y) < 0.55
    )
    assert widths[Q[:, 0] > 0.8].mean() > 2 * widths[Q[:, 0] < 0.2].mean()
    model.save(tmp_path / "m")
    assert_array_equal(load(tmp_path / "m").predict_interval(Q, 0.9), bounds)


@pytest.mark.parametrize("options", OPTION_SETS[:3])
def test_predict_set_reaches_level_after_tuning_on_noise(options):
    is_covered = []
    for seed in range(8):
        rng = np.random.default_rng(seed)
        (X, Q), (y, y_true) = rng.normal(size=(2, 150, 12)), rng.integers(6, size=(2, 150))
        sets = AutoKNNClassifier(**options).fit(X, y).predict_set(Q, 0.7)
        is_covered += [label in labels for label, labels in zip(y_true, sets, strict=True)]
    assert np.mean(is_covered) > 0.66


@pytest.mark.parametrize("options", [{}, FIXED_OPTIONS])
def test_predict_interval_reaches_level_for_new_groups(options):
    (X, y), (Q, y_true) = make_heteroscedastic_data(300, 0), make_heteroscedastic_data(2000, 1)
    groups = np.repeat(np.arange(300), 4)
    model = AutoKNNRegressor(**options).fit(X[groups], y[groups], groups=groups)
    assert compute_coverage(model.predict_interval(Q, 0.9), y_true) > 0.85


def test_predict_set_starts_with_prediction_and_grows_with_level():
    X, y = make_heteroscedastic_data(600, 0)
    model = AutoKNNClassifier().fit(X[:500], np.array([*"abc"])[np.digitize(y[:500], [0.5, 1.5])])
    narrow, wide = (model.predict_set(X[500:], level) for level in (0.01, 0.9))
    assert narrow == [[label] for label in model.predict(X[500:])] == [labels[:1] for labels in wide]
    assert max(map(len, wide)) > 1


def test_predict_interval_is_unbounded_with_too_few_calibration_rows(caplog):
    model = AutoKNNRegressor(**FIXED_OPTIONS).fit(*make_heteroscedastic_data(5, 0))
    assert model.predict_interval([[0, 0, 0]], 0.9).tolist() == [[-np.inf, np.inf]]
    assert "too few" in caplog.text
    with pytest.raises(ValueError, match="between 0 and 1"):
        model.predict_interval([[0, 0, 0]], 90)


@pytest.mark.parametrize("duplicate_count", [100, 200, 400])
@pytest.mark.parametrize("options", [{}, FIXED_OPTIONS])
def test_predict_interval_reaches_level_with_duplicate_rows(duplicate_count, options):
    (X, y), (Q, y_true) = make_heteroscedastic_data(400, 0), make_heteroscedastic_data(2000, 1)
    rows = np.append(np.arange(400), np.arange(duplicate_count))
    assert compute_coverage(AutoKNNRegressor(**options).fit(X[rows], y[rows]).predict_interval(Q, 0.9), y_true) > 0.85


def test_predict_interval_clips_at_zero_only_for_nonnegative_targets():
    rng = np.random.default_rng(0)
    X, y = rng.random((200, 1)), rng.exponential(size=200) ** 3
    nonnegative, shifted = (AutoKNNRegressor(plain=True).fit(X, values).predict_interval(X) for values in (y, y - 1))
    assert (shifted < -1).any() and np.allclose(nonnegative, np.maximum(shifted + 1, 0))


def test_compute_intervals_reaches_level_in_worst_period():
    errors = np.concatenate([np.arange(1, 21), 5 * np.arange(1, 21), np.arange(1, 21)])
    calibration = CalibrationSet(rows=np.arange(60), y_pred=np.zeros(60), conformal_statistics=np.ones(60), error=None)
    for period_count, half_width in (1, 75), (3, 90):  # The 55th of all 60 errors; the 18th of the worst 20.
        bounds = calibration._replace(period_count=period_count).compute_intervals(
            build_numeric_target(errors), np.zeros(1), np.ones(1), 0.9
        )
        assert np.allclose(bounds, [[-half_width, half_width]])


@pytest.mark.parametrize("class_frequencies", [(0.92, 0.08), (0.8, 0.12, 0.08)])
def test_predict_set_reaches_level_for_each_class(class_frequencies):
    rng = np.random.default_rng(0)
    y = rng.choice(len(class_frequencies), 8000, p=class_frequencies)
    X = rng.normal(size=(8000, 2)) + (y[:, None] == [1, 2])
    sets = AutoKNNClassifier(**FIXED_OPTIONS | {"k": 100}).fit(X[:2000], y[:2000]).predict_set(X[2000:], 0.8)
    is_covered = np.array([label in labels for label, labels in zip(y[2000:], sets, strict=True)])
    class_coverages = [is_covered[y[2000:] == label].mean() for label in range(len(class_frequencies))]
    assert min(class_coverages) > 0.72 and max(class_coverages[1:]) < 0.9
