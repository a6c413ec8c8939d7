"""Plots of a model's validation results: error against k, confusion matrix, residuals, and binary classifier curves."""

from typing import Any

import numpy as np
import plotly.graph_objects as go

from nearkin._logging import format_count
from nearkin.inspection.validation_summary import BinaryRanking, build_held_out_ranking
from nearkin.metrics.evaluation import format_score_value
from nearkin.metrics.scorers import resolve_scorer
from nearkin.model.cross_validation import get_calibration
from nearkin.model.ensemble import get_fitted_model
from nearkin.report.plots import (
    COLORS,
    GREY,
    MAX_SCATTER_POINTS,
    build_category_ticks,
    create_figure,
    escape_label,
    group_rare_classes,
)

# The maximum number of classes in a confusion matrix, and in one that has room for counts and for names on both axes.
MAX_CONFUSION_CLASSES, MAX_ANNOTATED_CLASSES = 30, 12

# The calibration plot has equal-frequency bins. More bins show more detail, and smaller ones are noisier.
MAX_CALIBRATION_BINS, MIN_ROWS_PER_BIN = 10, 30

# More points on a ROC or precision-recall curve enlarge the page without visible detail.
MAX_CURVE_POINTS = 2500

ENSEMBLE_SUBTITLE = "Of the largest vote alone; the model blends several, so the marked k need not be the best"


def plot_error_curve(model: object) -> go.Figure:
    """Plot the validation error against k, with the selected k marked.

    Parameters
    ----------
    model : AutoKNNClassifier or AutoKNNRegressor
        A fitted estimator.

    Returns
    -------
    plotly.graph_objects.Figure

    Raises
    ------
    ValueError
        If no validation ran, because every hyperparameter was fixed.
    """
    model = get_fitted_model(model)
    if not model.errors_by_k:
        raise ValueError("The model was not tuned, so it has no error curve. Fit it with several values of k, or cv.")
    scorer, selected_k = resolve_scorer(model.scoring, model.target), model.weighted_candidates[0][0].k
    title = escape_label(scorer._replace(positive=model.scored_class).full_title)
    by_k = {
        k: error if scorer.name == "rmse" else scorer.loss_to_value(error) for k, error in model.errors_by_k.items()
    }
    texts = [f"k = {k}: {format_score_value(scorer, value)}" for k, value in by_k.items()]
    curve = go.Scatter(x=[*by_k], y=[*by_k.values()], hovertext=texts, hoverinfo="text", mode="lines+markers")
    marker = go.Scatter(x=[selected_k], y=[by_k[selected_k]], text=[f"k = {selected_k}"], textposition="top center")
    marker.update(mode="markers+text", marker={"size": 15, "color": COLORS[5]}, hoverinfo="skip", cliponaxis=False)
    use_log_scale = max(by_k) > 10 * min(by_k)
    subtitle = "With the other settings as chosen" if len(model.weighted_candidates) == 1 else ENSEMBLE_SUBTITLE
    if len(model.weighted_candidates) == 1 and model.errors_by_k[selected_k] > min(model.errors_by_k.values()):
        subtitle = "The choice went by the error of the probabilities, which is steadier"
    return create_figure(
        [curve.update(line={"color": COLORS[0]}), marker],
        f"Validation {title} against k",
        subtitle,
        xaxis={
            "title": "k, the number of neighbours",
            "type": "log" if use_log_scale else "linear",
            "tickvals": [*by_k][:: len(by_k) // 17 + 1],
        },
        yaxis={"title": scorer.title, "tickformat": ".1%" if "accuracy" in scorer.name else "", "rangemode": "tozero"},
        showlegend=False,
    )


def plot_confusion(model: object) -> go.Figure:
    """Plot the confusion matrix of the held-out rows.

    Parameters
    ----------
    model : AutoKNNClassifier
        A fitted estimator.

    Returns
    -------
    plotly.graph_objects.Figure
    """
    model = get_fitted_model(model)
    if model.target.classes is None:
        raise ValueError("plot_confusion requires a classifier; got a regressor. Use plot_residuals.")
    calibration_set = get_calibration(model)
    display_indices, labels = group_rare_classes(model.target, MAX_CONFUSION_CLASSES)
    y_true, counts = model.target.values[calibration_set.rows], np.zeros((len(labels), len(labels)), np.int64)
    np.add.at(counts, (display_indices[y_true], display_indices[calibration_set.y_pred]), 1)
    heatmap = go.Heatmap(
        z=counts / np.maximum(counts.sum(axis=1, keepdims=True), 1),
        text=[[f"{count:,}" for count in row] for row in counts],
        texttemplate="%{text}" if len(labels) <= MAX_ANNOTATED_CLASSES else "",
        hovertext=[
            [f"{count:,} of {actual} predicted as {predicted}" for predicted, count in zip(labels, row, strict=True)]
            for actual, row in zip(labels, counts, strict=True)
        ],
        colorscale=[[0, "#f6f8fa"], [0.05, "#d3e6f3"], [1, COLORS[0]]],
    )
    x_ticks, y_ticks = build_category_ticks(labels), build_category_ticks(labels)
    if len(labels) > MAX_ANNOTATED_CLASSES:  # The labels would overlap on the x axis, so it shows class numbers.
        small_font = {"tickfont": {"size": 10}}
        x_ticks = build_category_ticks([str(index + 1) for index in range(len(labels))]) | small_font
        y_ticks = build_category_ticks([f"{label} {index + 1}" for index, label in enumerate(labels)]) | small_font
    return create_figure(
        [heatmap.update(hoverinfo="text", zmin=0, zmax=1, showscale=False, xgap=2, ygap=2)],
        "Confusion matrix",
        f"{format_count(len(y_true), 'held-out row')}; the diagonal is right",
        xaxis={"title": "predicted", **x_ticks},
        yaxis={"title": "true class", "autorange": "reversed", **y_ticks},
    )


def plot_residuals(model: object) -> go.Figure:
    """Plot the residuals of the held-out rows against their predictions.

    Parameters
    ----------
    model : AutoKNNRegressor
        A fitted estimator.

    Returns
    -------
    plotly.graph_objects.Figure
    """
    model = get_fitted_model(model)
    if model.target.classes is not None:
        raise ValueError("plot_residuals requires a regressor; got a classifier. Use plot_confusion.")
    calibration_set = get_calibration(model)
    step = len(calibration_set.rows) // MAX_SCATTER_POINTS + 1
    row_indices, predictions = calibration_set.rows[::step], calibration_set.y_pred[::step]
    trace = go.Scatter(
        x=predictions,
        y=model.target.values[row_indices] - predictions,
        hovertext=[escape_label(model.row_metadata.format_label(index)) for index in row_indices],
        mode="markers",
        marker={"color": COLORS[0], "size": 5, "opacity": 0.45},
        hoverinfo="text+x+y",
    )
    return create_figure(
        [trace],
        "Residuals",
        f"{format_count(len(row_indices), 'held-out row')}; above the line, the prediction was too low",
        xaxis={"title": f"predicted {escape_label(model.target.name)}"},
        yaxis={"title": "true less predicted", "zeroline": True, "zerolinecolor": GREY, "zerolinewidth": 2},
    )


def plot_precision_recall(model: object) -> go.Figure:
    """Plot the precision against the recall of the positive class, for the held-out rows at every threshold.

    Parameters
    ----------
    model : AutoKNNClassifier
        A fitted estimator with two classes.

    Returns
    -------
    plotly.graph_objects.Figure
    """
    ranking = _require_ranking(model)
    curve, label = ranking.curve, escape_label(ranking.positive_label)
    line = _build_curve_trace(ranking, curve.recall, curve.precision, y_start=curve.precision[0])
    traces = [line.update(line_shape="vh"), _build_reference_line([0, 1], [ranking.prevalence] * 2)]
    threshold = ranking.training_target.threshold
    if threshold and (point := ranking.compute_operating_point(threshold)).precision is not None:
        text = f"threshold {threshold:.4g}"
        marker = go.Scatter(x=[point.recall], y=[point.precision], text=[text], hoverinfo="skip")
        marker.update(mode="markers+text", marker={"size": 12, "color": COLORS[5]}, cliponaxis=False)
        traces.append(marker.update(textposition="top right" if point.recall < 0.5 else "top left"))
    subtitle = f"Average precision {curve.average_precision:.1%}; the dashed line is guessing"
    layout = _build_percent_layout(f"recall: {label} rows that are flagged", "precision: flags that are right")
    return create_figure(traces, "Precision and recall", subtitle, **layout)


def plot_roc(model: object) -> go.Figure:
    """Plot the ROC curve of the positive class, for the held-out rows.

    Parameters
    ----------
    model : AutoKNNClassifier
        A fitted estimator with two classes.

    Returns
    -------
    plotly.graph_objects.Figure
    """
    ranking = _require_ranking(model)
    x, y = ranking.curve.false_positive_rate, ranking.curve.recall
    auc = np.diff(x, prepend=0) @ (y - np.diff(y, prepend=0) / 2)
    traces = [_build_curve_trace(ranking, x, y, y_start=0), _build_reference_line([0, 1], [0, 1])]
    layout = _build_percent_layout(
        "other rows that are flagged", f"{escape_label(ranking.positive_label)} rows that are flagged"
    )
    return create_figure(traces, "ROC curve", f"AUC {auc:.1%}; the dashed line is guessing", **layout)


def plot_calibration(model: object) -> go.Figure:
    """Plot the fraction of held-out rows that are positive, against their predicted probability.

    Parameters
    ----------
    model : AutoKNNClassifier
        A fitted estimator with two classes.

    Returns
    -------
    plotly.graph_objects.Figure
    """
    ranking = _require_ranking(model)
    probabilities, weights, label = ranking.probabilities, ranking.weights, escape_label(ranking.positive_label)
    bin_count = int(np.clip(len(weights) // MIN_ROWS_PER_BIN, 2, MAX_CALIBRATION_BINS))
    edges = np.quantile(probabilities, np.arange(1, bin_count) / bin_count)
    bin_ids = np.unique(np.searchsorted(edges, probabilities.round(12) - 1e-11), return_inverse=True)[1]
    predicted, observed = (
        np.bincount(bin_ids, weights * values) / np.bincount(bin_ids, weights)
        for values in (probabilities, ranking.is_positive)
    )
    trace = go.Scatter(x=predicted, y=observed, mode="lines+markers", line={"color": COLORS[0]}, cliponaxis=False)
    trace.update(hovertext=[format_count(size, "row") for size in np.bincount(bin_ids).tolist()], hoverinfo="text+x+y")
    axis_max = min(1.1 * max(predicted.max(), observed.max()), 1)
    layout = _build_percent_layout(f"predicted probability of {label}", f"rows that were {label}", axis_max)
    subtitle = "On the dashed line, a probability means what it says"
    return create_figure(
        [trace, _build_reference_line([0, axis_max], [0, axis_max])], "Calibration", subtitle, **layout
    )


def _require_ranking(model: object) -> BinaryRanking:
    if (ranking := build_held_out_ranking(get_fitted_model(model))) is None:
        raise ValueError("This plot requires a classifier of two classes, with held-out rows of both.")
    return ranking


def _build_curve_trace(ranking: BinaryRanking, x: np.ndarray, y: np.ndarray, y_start: float) -> go.Scatter:
    """Build a line through `x` and `y`. It starts at (0, `y_start`), where no row is predicted positive."""
    indices = np.unique(np.linspace(0, len(x) - 1, MAX_CURVE_POINTS).round().astype(np.int64))
    texts = ["", *(f"threshold {threshold:.3g}" for threshold in ranking.curve.thresholds[indices])]
    x, y = np.append(0, x[indices]), np.append(y_start, y[indices])
    return go.Scatter(x=x, y=y, hovertext=texts, hoverinfo="text+x+y").update(mode="lines", line={"color": COLORS[0]})


def _build_reference_line(x: list[float], y: list[float]) -> go.Scatter:
    return go.Scatter(x=x, y=y, mode="lines", line={"color": GREY, "dash": "dash", "width": 1.5}, hoverinfo="skip")


def _build_percent_layout(x_title: str, y_title: str, axis_max: float = 1.0) -> dict[str, Any]:
    axis = {"tickformat": ".3~%", "hoverformat": ".1%", "range": [-0.01 * axis_max, 1.02 * axis_max]}
    return {"xaxis": {"title": x_title, **axis}, "yaxis": {"title": y_title, **axis}, "showlegend": False}
