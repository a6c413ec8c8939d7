"""Decision thresholds and ranking metrics for imbalanced classes."""

import json
from pathlib import Path

import numpy as np
import polars as pl
import pytest
from sklearn import metrics

from nearkin import load, report

FIT_COMMAND = "fit t.csv --plain --k 40 --metric euclidean --scale none --weights uniform -o m"


def write_loans(name, seed, signal=1.0, minority_classes=("bad",)):
    rng = np.random.default_rng(seed)
    y = np.where(rng.random(600) < 0.08, rng.choice(minority_classes, 600), "good")
    pl.DataFrame({"rate": rng.normal(size=600) + signal * (y != "good"), "loan": y}).write_csv(name)
    return y


def test_evaluate_matches_predict_at_each_threshold(nearkin):
    write_loans("t.csv", 0)
    is_bad, fit_output = write_loans("q.csv", 1) == "bad", nearkin(f"{FIT_COMMAND} --threshold 0.15").stdout
    assert (
        fit_output.index("Expected AUC")
        < fit_output.index("Expected average precision of bad")
        < fit_output.index("Expected error")
    )
    assert "<- this model" in fit_output
    assert nearkin("evaluate m q.csv").stdout.splitlines()[1].split()[0] == "AUC"
    result = json.loads(nearkin("evaluate m q.csv --json").stdout)
    assert result["scores"]["error"]["baseline"] == pytest.approx(is_bad.mean())
    assert [point["threshold"] for point in result["thresholds"]["by_threshold"]] == [0.5, 0.2, 0.15, 0.1, 0.05]
    for point in result["thresholds"]["by_threshold"]:
        option = "" if point["threshold"] == 0.15 else f"--threshold {point['threshold']}"
        flagged = pl.read_csv(nearkin(f"predict m q.csv {option}").stdout.encode())["prediction"].to_numpy() == "bad"
        expected = flagged.mean(), is_bad[flagged].mean() if flagged.any() else None, flagged[is_bad].mean()
        assert (point["flagged"], point["precision"], point["recall"]) == pytest.approx(expected)
    for option, prediction in ("", "good"), ("--positive good --threshold 0.999", "bad"):
        assert json.loads(nearkin(f"explain m --row 0.3 --json {option}").stdout)[0]["prediction"] == prediction
    assert nearkin("predict m q.csv --positive good").is_single_error("along with a threshold")
    assert nearkin(f"{FIT_COMMAND} --positive worse").is_single_error("one of bad, good")


@pytest.mark.parametrize(("signal", "minority_classes"), [(1.5, ["bad"]), (0, ["bad"]), (1.5, ["bad", "late"])])
def test_report_uses_ranking_metrics_for_imbalanced_classes(nearkin, signal, minority_classes):
    write_loans("t.csv", 0, signal, minority_classes)
    assert nearkin(f"{FIT_COMMAND} --report r.html").exit_code == 0
    html = Path("r.html").read_text("utf-8")
    assert ("not clearly better than guessing" in html) == (signal == 0)
    assert ("rows found (recall)" in html) == ("ROC curve" in html) == (len(minority_classes) == 1)


def test_ranking_plots_use_held_out_rows(nearkin):
    is_bad = write_loans("t.csv", 0) == "bad"
    ranking, model = json.loads(nearkin(f"{FIT_COMMAND} --json").stdout)["ranking"], load("m")
    calibration_set = model.model_.calibration_set
    is_bad = is_bad[calibration_set.rows]
    probabilities = np.where(
        is_bad, calibration_set.conformal_statistics, 1 - calibration_set.conformal_statistics
    ).round(9)
    roc, precision, calibration = (
        plot(model).data[0] for plot in (report.plot_roc, report.plot_precision_recall, report.plot_calibration)
    )
    assert metrics.auc(roc.x, roc.y) == pytest.approx(metrics.roc_auc_score(is_bad, probabilities))
    assert np.diff(precision.x) @ precision.y[1:] == pytest.approx(
        metrics.average_precision_score(is_bad, probabilities)
    )
    assert ranking["auc"]["value"] == pytest.approx(metrics.auc(roc.x, roc.y))
    bin_counts = [int(text.split()[0]) for text in calibration.hovertext]
    assert np.average([calibration.x, calibration.y], 1, bin_counts) == pytest.approx(
        [probabilities.mean(), is_bad.mean()]
    )


def test_fit_tunes_threshold_in_nested_folds_and_saves_it(nearkin):
    write_loans("t.csv", 0, 1.5)
    result = json.loads(nearkin(f"{FIT_COMMAND} --scoring balanced-accuracy --folds 3 --json").stdout)
    assert 0.02 < result["thresholds"]["threshold"] == load("m").threshold_ < 0.2
    assert result["score"]["value"] > 0.7
    assert result["error"] > result["baseline"]


def test_report_lists_auc_before_accuracy(nearkin):
    Path("t.csv").write_text("x,y\n" + "".join(f"{x * x % 61},{'ab'[x * x % 61 > 56]}\n" for x in range(61)))
    nearkin("fit t.csv --plain --k 3 --metric euclidean --scale none --weights uniform --report t.html")
    html = Path("t.html").read_text("utf-8")
    assert html.index("its AUC was") < html.index("Always guessing the commonest class")
