"""`nearkin report` and the values in the HTML report."""

import re
from pathlib import Path

import numpy as np
import pytest
from sklearn import metrics

from nearkin import AutoKNNRegressor, load
from nearkin.metrics.evaluation import summarize_errors
from nearkin.model.cross_validation import get_calibration
from nearkin.report import plot_rows, write_report
from nearkin.report.html import build_example_prediction

FIXED_PARAMS = {"plain": True, "k": 2, "metric": "euclidean", "scale": "none", "weights": "uniform"}
FIT_COMMAND = "fit t.csv --plain --k 2 --metric euclidean --scale none --weights uniform"
X = np.random.default_rng(0).normal(size=(40, 3)).round(3)
Y = (X[:, 0] ** 3).round(3)


@pytest.fixture
def estimator(nearkin):
    np.savetxt("t.csv", np.column_stack([X, Y]), "%g", ",", header="a,b,c,y", comments="")
    nearkin(FIT_COMMAND)
    return load("t.nearkin")


@pytest.mark.parametrize("weights", [None, np.random.default_rng(1).uniform(0.1, 9, 40)])
def test_error_sizes_match_scikit_learn(weights):
    model = AutoKNNRegressor(**FIXED_PARAMS).fit(X, Y, sample_weight=weights).model_
    rows, predicted = get_calibration(model).rows, get_calibration(model).y_pred
    oracles = metrics.median_absolute_error, metrics.mean_absolute_error, metrics.r2_score
    expected = [
        oracle(Y[rows], predicted, sample_weight=None if weights is None else weights[rows]) for oracle in oracles
    ]
    assert list(summarize_errors(model.target.take(rows), predicted)) == pytest.approx(expected)


def test_report_formats_errors_like_targets(tmp_path):
    write_report(AutoKNNRegressor(**FIXED_PARAMS).fit(X, (1e6 * Y).round()), tmp_path / "r.html")
    text = (tmp_path / "r.html").read_text("utf-8").partition("<script>")[0]
    assert re.search(r"was \d{5,}\. ", text)
    assert not re.search(r"\d,\d{3}", text)


def test_worked_prediction_excludes_query_from_its_neighbors(estimator):
    example = build_example_prediction(estimator.model_, None)
    query_index, *neighbor_indices = np.argsort(np.linalg.norm(X - example.query.values, axis=1))[:3]
    assert (example.name, float(example.true_target)) == (f"line {query_index + 2}", Y[query_index])
    assert example.neighbor_names == [f"line {row + 2}" for row in neighbor_indices]
    assert float(example.prediction) == pytest.approx(Y[neighbor_indices].mean(), abs=1e-3)


def test_worked_prediction_keeps_digits_that_distinguish_targets():
    years = 1990 + np.arange(40) / 100
    example = build_example_prediction(AutoKNNRegressor(**FIXED_PARAMS).fit(years[:, None], years).model_, None)
    assert len({example.true_target, *example.targets}) == 3
    assert len({len(cell) for cell in example.columns[0].cells}) == 1


def test_report_options_select_axes_and_query(nearkin, estimator):
    assert nearkin("report t.nearkin --x c --y b --row 0.1,0.25,0.75").exit_code == 0
    html = Path("t.html").read_text("utf-8")
    predicted = nearkin("predict t.nearkin --row 0.1,0.25,0.75").stdout.strip()
    assert f"<b>{predicted}</b>" in html
    assert '"x": [0.75], "y": [0.25]' in html
    assert "median error" in html
    assert "typical error" not in html
    assert nearkin("report t.nearkin --x c").is_single_error("both --x and --y")
    assert nearkin("report t.nearkin --x c --y c").is_single_error("2 different columns")
    assert nearkin("report t.nearkin --x c --y d").is_single_error("no column 'd'")
    assert nearkin("report t.nearkin --row 1,2").is_single_error("needs 3")


def test_plot_rows_marks_single_query_on_original_columns(estimator):
    query_trace = plot_rows(estimator, ["c", "a", "b"], query=[[1, 2, 3]]).data[-1]
    assert (query_trace.x, query_trace.y, query_trace.z) == ((3,), (1,), (2,))
    with pytest.raises(ValueError, match="real columns"):
        plot_rows(estimator, query=[[1, 2, 3]])
    with pytest.raises(ValueError, match="one row, not 40"):
        plot_rows(estimator, ["a", "b"], query=X)


def test_audit_lists_each_label_conflict_once(nearkin):
    rows = np.column_stack([np.vstack([X, X[[0, 0, 1]]]), [*Y, 7, 8, 9]])
    np.savetxt("t.csv", rows, "%g", ",", header="a,b,c,y", comments="")
    nearkin(FIT_COMMAND)
    conflict_section = nearkin("audit t.nearkin").stdout.split("5 rows have the same cells")[1].split("far from")[0]
    assert sum(line.count("line ") == 2 for line in conflict_section.splitlines()) == 2
