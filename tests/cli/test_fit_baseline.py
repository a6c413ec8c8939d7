"""The validation curve and the comparison with plain k-NN that `nearkin fit` prints."""

import re
from pathlib import Path

import numpy as np
import pytest

from nearkin.metrics.scorers import get_scorers
from nearkin.model.member import CandidateConfig, MetricSpaceConfig
from nearkin.model_selection.ensemble_selection import EnsembleSelectionData, OutOfFoldPredictions
from nearkin.neighbors.weights import Weighting
from nearkin.preprocessing.target import Target


def test_baseline_curve_matches_leave_one_out_errors(nearkin):
    rng = np.random.default_rng(0)
    x = rng.normal(size=90).round(6)
    y = x + rng.normal(size=90) > 0
    Path("t.csv").write_text("x,y\n" + "".join(f"{a},{'pq'[int(b)]}\n" for a, b in zip(x, y, strict=True)))
    neighbor_indices = np.argsort(np.abs(x[:, None] - x), axis=1)[:, 1:]
    error_counts = {k: int(((y[neighbor_indices[:, :k]].mean(axis=1) > 0.5) != y).sum()) for k in (1, 3, 9)}
    stdout = nearkin("fit t.csv --k 1,3,9").stdout
    assert {int(k): int(count) for k, count in re.findall(r"(\d+) +[\d.]+% +(\d+) of 90", stdout)} == error_counts
    assert f"textbook k-NN has k = {min(error_counts, key=error_counts.get)}," in stdout
    assert re.search(r"Expected error: (\S+)", stdout)[1] == re.search(r"default model (\S+%)", stdout)[1]
    assert stdout.index("Expected error") < stdout.index("textbook")
    assert "Chose a blend" not in stdout


def test_baseline_comparison_tunes_threshold_on_other_rows(nearkin):
    x, noise = np.random.default_rng(0).normal(size=(2, 150))
    np.savetxt("t.csv", np.column_stack([x, x + 2 * noise > 2]), "%g", ",", header="x,y", comments="")
    stdout = nearkin("fit t.csv --k 5,15 --scoring f1").stdout
    expected, ensemble_score = (
        re.search(rf"{prefix} (\d\.\d+)", stdout)[1] for prefix in ("Expected F1 of 1:", "default model")
    )
    assert float(ensemble_score) == pytest.approx(float(expected), abs=1e-3)


def test_fit_verbose_lists_ensemble_unless_plain(nearkin):
    assert "Chose a blend of" in nearkin("fit fruit.csv --k 1,3 --weights distance --verbose").stdout
    stdout = nearkin("fit fruit.csv --plain --k 1,3 --verbose").stdout
    assert "Chose k = 1," in stdout
    assert "<- chosen" in stdout
    assert "blend" not in stdout


def test_baseline_gain_selects_k_on_other_rows():
    """Each k has error 0 on one split and 2 on the other, so selecting on the other split always gives 2."""
    split_ids, y_true = np.arange(20) % 2, Target(name="y", values=np.zeros(20), classes=None)
    plain_space, learned_space = (
        MetricSpaceConfig(metric="manhattan", scale="standard", ties="fair", learned=embedding)
        for embedding in ("none", "map")
    )
    k1_weighting, k3_weighting = Weighting(1, "uniform"), Weighting(3, "uniform")
    gain = EnsembleSelectionData(
        candidates=[
            CandidateConfig(plain_space, k1_weighting),
            CandidateConfig(plain_space, k3_weighting),
            CandidateConfig(learned_space, k1_weighting),
        ],
        predictions=OutOfFoldPredictions.from_dense(
            [2.0 * split_ids[:, None], 2.0 * (1 - split_ids[:, None]), np.full((20, 1), 0.5)]
        ),
        y_true=y_true,
        split_ids=split_ids,
        groups=None,
        select_mixtures=lambda rows: {learned_space: {k1_weighting: 1.0}},
        smoothing=np.zeros(1),
        scorer=get_scorers(y_true)[0],
    ).compute_gain(get_scorers(y_true)[0])
    assert gain == pytest.approx((2, 0.5, 1.5, 0))


def test_fit_prints_all_scores_with_same_decimals(nearkin):
    rows = np.random.default_rng(0).normal(size=(60, 2))
    np.savetxt("t.csv", np.column_stack([rows, 100 * rows[:, 0]]), "%g", ",", header="a,b,y", comments="")
    stdout = nearkin("fit t.csv --plain --k 1,3,30 --metric euclidean --scale none --weights uniform").stdout
    decimals = [len(digits) for digits in re.findall(r"\d\.(\d+)", stdout)]
    assert len(decimals) >= 7
    assert len(set(decimals)) == 1
