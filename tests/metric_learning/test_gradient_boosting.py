import subprocess
import sys

import numpy as np
import pytest
from sklearn.ensemble import HistGradientBoostingClassifier, HistGradientBoostingRegressor

from nearkin import AutoKNNClassifier, load
from nearkin.metric_learning import LearningSettings, _booster_training
from nearkin.metric_learning.gradient_boosting import BoostedScores
from nearkin.metric_learning.trees import TreeEnsemble
from nearkin.preprocessing.target import Target, build_class_target

FAST_SETTINGS = LearningSettings(may_rescale=True, splits=[], seed=0, deadline=np.inf, iteration_fraction=0.1)


def generate_interaction_data(row_count, seed=0):
    """Return (X, y), where y is the XNOR of thresholds on two columns."""
    X = np.random.default_rng(seed).normal(size=(row_count, 5))
    return X, (X[:, 0] > 0.5) == (X[:, 1] > -0.5)


def fit_embedding(X, target, settings=FAST_SETTINGS) -> BoostedScores:
    return BoostedScores.fit(X, target, "manhattan", settings)


@pytest.mark.parametrize("class_count", [0, 2, 3])
def test_tree_ensemble_matches_scikit_learn_scores(class_count, monkeypatch):
    X = np.random.default_rng(0).normal(size=(300, 4))
    y = X[:, 0] * X[:, 1] + X[:, 2]
    target = build_class_target(np.digitize(y, [0, 1][: class_count - 1])) if class_count else Target(values=y)
    booster_class, boosters = HistGradientBoostingClassifier if class_count else HistGradientBoostingRegressor, []

    def create_booster(**options):
        boosters.append(booster_class(**options))
        return boosters[0]

    monkeypatch.setattr(_booster_training, booster_class.__name__, create_booster)
    base_scores, trees = _booster_training.train_booster(X, target, np.arange(300) % 4 == 0, FAST_SETTINGS)
    scores = np.tile(base_scores, (len(X), 1))
    TreeEnsemble.concatenate(trees).add_scores(scores, X)
    stages = list(boosters[0].staged_decision_function(X) if class_count else boosters[0].staged_predict(X))
    expected = stages[len(trees) // boosters[0].n_trees_per_iteration_ - 1].reshape(len(X), -1)
    assert scores[:, -expected.shape[1] :] == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize("mode", [0.1, 0.7])  # float32 rounds one up and the other down
@pytest.mark.parametrize("is_weighted", [False, True])
def test_float32_threshold_keeps_most_frequent_value_on_its_side(mode, is_weighted):
    rng = np.random.default_rng(0)
    X = mode + (rng.random((1500, 2)) < [0.4, 1]) * rng.exponential(size=(1500, 2))
    target = Target(values=1.0 * (X[:, 0] > mode), sample_weights=1 + rng.random(1500) if is_weighted else None)
    scores = fit_embedding(X, target).compute_scores(X)[:, 0]
    assert np.corrcoef(scores, target.values)[0, 1] > 0.98


def test_scores_do_not_leak_training_targets():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(1200, 3))
    y = X[:, 0] + rng.normal(size=1200)
    embedding = fit_embedding(X[:600], Target(values=y[:600]))
    noise, scores = y - X[:, 0], embedding.compute_scores(X)[:, 0]
    assert np.corrcoef(scores[:600], noise[:600])[0, 1] < 0.08
    assert np.corrcoef(scores[600:], X[600:, 0])[0, 1] > 0.9
    assert np.array_equal(embedding.transform(X[7:8]), embedding.transform(X)[7:8])
    assert embedding.compute_scores(X + 1e-13) == pytest.approx(scores[:, None])


def test_scores_do_not_leak_targets_within_a_group():
    rng, groups = np.random.default_rng(0), np.arange(600) // 10
    X, y = np.c_[rng.normal(size=(60, 3))[groups], rng.normal(size=600)], rng.normal(size=60)[groups]
    splits = [(np.flatnonzero(groups % 5 != fold), np.flatnonzero(groups % 5 == fold)) for fold in range(5)]
    grouped = fit_embedding(X, Target(y), FAST_SETTINGS._replace(splits=splits))
    ungrouped = fit_embedding(X, Target(y))
    assert np.corrcoef(grouped.compute_scores(X)[:, 0], y)[0, 1] < 0.4
    assert np.corrcoef(ungrouped.compute_scores(X)[:, 0], y)[0, 1] > 0.7


@pytest.mark.parametrize("y", [np.zeros(200), np.arange(200) == 0, np.arange(200) % 2 + 2 * (np.arange(200) == 0)])
def test_fit_handles_constant_target_singleton_class_and_two_distinct_points(y):
    target = Target(values=y) if y.dtype == float else build_class_target(y)
    for X in generate_interaction_data(200)[0], np.arange(200.0)[:, None] % 2:
        assert np.isfinite(fit_embedding(X, target).transform(X)).all()


def test_fit_stops_after_one_round_when_deadline_has_expired():
    X, y = generate_interaction_data(300)
    assert len(fit_embedding(X, build_class_target(y), FAST_SETTINGS._replace(deadline=0)).trees.roots) == 4


def test_default_model_learns_interaction_and_predicts_without_scikit_learn(tmp_path):
    (X, y), (Q, y_true) = generate_interaction_data(400), generate_interaction_data(300, seed=1)
    model = AutoKNNClassifier().fit(X, y)
    assert "boosted" in [member.space.learned for member in model.model_.members]
    assert model.score(Q, y_true) > 0.95
    model.save(path := tmp_path / "model")
    assert np.array_equal(load(path).predict_proba(Q), model.predict_proba(Q))
    script = "import sys; from nearkin.cli.app import app; app(standalone_mode=False); print('sklearn' in sys.modules)"
    command = [sys.executable, "-c", script, "predict", path, "--row", "1,1,0,0,0"]
    assert subprocess.run(command, capture_output=True, text=True, check=True).stdout.split()[-1] == "False"


@pytest.mark.parametrize("key", ["roots", "depths", "outputs", "coordinates", "children"])
def test_from_dict_rejects_out_of_range_tree_index(key):
    X, y = generate_interaction_data(200)
    saved = fit_embedding(X, build_class_target(y)).to_dict()
    assert BoostedScores.from_dict(saved, 5).coordinate_count == 7
    saved["trees"][key][0] = 10**6
    with pytest.raises(ValueError, match=f"the trees' {key} are out of range"):
        BoostedScores.from_dict(saved, 5)
