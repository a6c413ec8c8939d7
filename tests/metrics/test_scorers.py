import numpy as np
import pytest
from sklearn import metrics
from sklearn.model_selection import KFold

from nearkin import AutoKNNClassifier, load
from nearkin.metrics.scorers import resolve_scorer
from nearkin.preprocessing.target import Target
from nearkin.report import plot_error_curve


@pytest.mark.parametrize("classes", [2, 4])
def test_scorers_match_scikit_learn(classes):
    rng = np.random.default_rng(0)
    y, weights, outputs = rng.integers(classes, size=200), rng.random(200), rng.integers(1, 5, (200, classes))
    outputs = outputs / outputs.sum(axis=1, keepdims=True)
    y_true, y_pred, weight_options = (
        Target(y, np.arange(classes), sample_weights=weights),
        outputs.argmax(axis=1),
        {"sample_weight": weights},
    )
    minority = {"pos_label": np.bincount(y).argmin()}
    expected = {
        "accuracy": 1 - metrics.accuracy_score(y, y_pred, **weight_options),
        "balanced_accuracy": metrics.balanced_accuracy_score(y, y_pred, **weight_options),
        "f1": metrics.f1_score(y, y_pred, **(minority if classes == 2 else {"average": "macro"}), **weight_options),
        "auc": metrics.roc_auc_score(
            y, outputs[:, 1] if classes == 2 else outputs, multi_class="ovr", **weight_options
        ),
        "average_precision": metrics.average_precision_score(
            y,
            outputs[:, minority["pos_label"]] if classes == 2 else outputs,
            **(minority if classes == 2 else {}),
            **weight_options,
        ),
        "log_loss": metrics.log_loss(y, outputs, **weight_options),
    }
    regression_target = Target(y * 1.0, sample_weights=weights)
    cases = [(name, y_true, value) for name, value in expected.items()]
    cases += [("rmse", regression_target, metrics.root_mean_squared_error(y, outputs[:, 0], **weight_options))]
    cases += [("mae", regression_target, metrics.mean_absolute_error(y, outputs[:, 0], **weight_options))]
    for name, target, value in cases:
        scorer = resolve_scorer(name, target)
        assert scorer.loss_to_value(scorer.compute_loss(outputs, target)) == pytest.approx(value), name


@pytest.mark.parametrize(("counts", "minority"), [((3, 7), 0), ((7, 3), 1), ((5, 5), 1)])
def test_binary_f1_scores_minority_training_class(counts, minority):
    rng, classes = np.random.default_rng(0), np.array(["a", "b"])
    y_train = Target(np.repeat([0, 1], counts), classes, sample_weights=np.repeat([9.0, 1.0], counts))
    y_true, outputs = Target((rng.random(99) < counts[0] / 10) * 1, classes), rng.random((99, 2))
    scorer, macro, label_pair = (
        resolve_scorer("f1", y_train),
        resolve_scorer("f1_macro", y_train),
        (y_true.values, outputs.argmax(1)),
    )
    assert scorer.full_title == f"F1 of {classes[minority]}" and macro.full_title == "F1"
    assert scorer.loss_to_value(scorer.compute_loss(outputs, y_true)) == pytest.approx(
        metrics.f1_score(*label_pair, pos_label=minority)
    )
    assert macro.loss_to_value(macro.compute_loss(outputs, y_true)) == pytest.approx(
        metrics.f1_score(*label_pair, average="macro")
    )


def test_f1_tuning_is_independent_of_class_labels(tmp_path):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(300, 2))
    is_rare = X[:, 0] + 2 * rng.normal(size=300) > 2.5
    folds = list(KFold(3).split(X))
    options = {"plain": True, "k": [1, 5, 25], "weights": "uniform", "scoring": "f1", "cv": folds}
    first, second = (AutoKNNClassifier(**options).fit(X, np.where(is_rare, rare_label, "m")) for rare_label in "az")
    assert first.by_k_ == second.by_k_
    first.partial_fit(np.tile(X, (2, 1)), ["a"] * 600).save(tmp_path / "m")  # The curve still scores that class.
    assert "F1 of a " in plot_error_curve(load(tmp_path / "m")).layout.title.text
