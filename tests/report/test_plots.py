import datetime as dt

import numpy as np
import polars as pl
import pytest

from nearkin import AutoKNNClassifier, AutoKNNRegressor, report

RNG = np.random.default_rng(0)


@pytest.fixture(scope="module")
def quadrant_model():
    X = pl.DataFrame(RNG.uniform(-1, 1, (600, 4)), ["noise", "east", "more noise", "north"])
    return AutoKNNClassifier().fit(X, np.where(X["east"] * X["north"] > 0, "even", "odd"))


def test_plot_regions_shows_predictions_over_the_important_columns(quadrant_model):
    figure = report.plot_regions(quadrant_model)
    surface = figure.data[0]
    assert (figure.layout.xaxis.title.text, figure.layout.yaxis.title.text) == ("east", "north")
    assert np.mean(surface.z == (np.outer(surface.y, surface.x) < 0)) > 0.93
    assert "slice" in figure.layout.title.subtitle.text


def test_weight_error_and_confusion_plots_match_the_model(quadrant_model):
    assert {name.strip() for name in report.plot_column_weights(quadrant_model).layout.yaxis.ticktext[:2]} == {
        "east",
        "north",
    }
    curve, marker = report.plot_error_curve(quadrant_model).data
    assert dict(zip(curve.x, curve.y, strict=True)) == quadrant_model.by_k_ and marker.x == (
        quadrant_model.chosen_["k"],
    )
    counts = np.array(report.plot_confusion(quadrant_model).data[0].text, int)
    assert counts.sum() == 600 and np.trace(counts) > 540


def test_plot_column_importances_matches_column_importances(quadrant_model):
    figure = report.plot_column_importances(quadrant_model)
    names = [name.strip() for name in figure.layout.yaxis.ticktext]
    assert dict(zip(names, figure.data[0].x, strict=True)) == quadrant_model.column_importances_


def test_plot_rows_supports_two_and_three_dimensions(quadrant_model):
    figure_2d, figure_3d = (
        report.plot_rows(quadrant_model),
        report.plot_rows(quadrant_model, ["east", "north", "noise"]),
    )
    assert "projection" in figure_2d.layout.title.subtitle.text and sum(len(trace.x) for trace in figure_2d.data) == 600
    assert (figure_3d.data[0].x * figure_3d.data[0].y > 0).all() and report.plot_rows(
        quadrant_model, dimensions=3
    ).data[0].z.any()


@pytest.mark.parametrize(
    "X",
    [
        {"only": RNG.normal(size=40)},
        {"only": [*"ab"] * 20},
        {"same": [1] * 40},
        {"a": [*"abcd"] * 10, "b": [True, False] * 20, "c": [None, "x", "y", "x"] * 10},
        {"day": [dt.date(2024, 1, 1) + dt.timedelta(n) for n in range(40)], "gaps": [None, 1.5, 2, 1e140] * 10},
        {"a": [1, 2], "b": [3, 5], "c": [0, 1]},
    ],
)
@pytest.mark.parametrize("estimator_type", [AutoKNNClassifier, AutoKNNRegressor])
def test_write_report_handles_degenerate_tables(X, estimator_type, tmp_path):
    X = pl.DataFrame(X, strict=False)
    report.write_report(estimator_type().fit(X, np.arange(len(X)) % 35), tmp_path / "r.html")
    assert f"of its {len(X)} rows" in (tmp_path / "r.html").read_text("utf-8")


def test_plot_regions_shrinks_the_grid_for_a_short_wide_table(monkeypatch):
    monkeypatch.setattr("nearkin.report.decision_regions.MAX_SEARCH_COST", 1500 * 10 * 30**2)
    X = np.random.default_rng(0).random((20, 10))
    model = AutoKNNRegressor(plain=True, k=3, metric="euclidean", scale="none", weights="uniform").fit(X, X[:, 0])
    assert np.shape(report.plot_regions(model, [0, 1]).data[0].z) == (30, 30)
