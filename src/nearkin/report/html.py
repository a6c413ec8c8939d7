"""The HTML report: one file that embeds its script and data, and whose content security policy forbids any request."""

import html
import json
from collections.abc import Iterable
from os import PathLike
from pathlib import Path
from typing import Any, NamedTuple

import jinja2
import numpy as np
import plotly.graph_objects as go
from plotly.offline import get_plotlyjs

from nearkin import __version__
from nearkin._atomic_file import open_atomic
from nearkin._formatting import make_number_formatter
from nearkin._logging import escape_control_characters, format_count, format_list, truncate_text
from nearkin.audit.audit import audit_model
from nearkin.inspection.column_profile import get_target_formatter, get_top_column_names, rank_columns_by_importance
from nearkin.inspection.explanation import explain_queries
from nearkin.inspection.explanation_view import ColumnComparison, compare_columns
from nearkin.inspection.validation_summary import (
    build_held_out_ranking,
    estimate_ranking_scores,
    summarize_forward_validation,
)
from nearkin.metrics.evaluation import summarize_errors
from nearkin.metrics.thresholds import describe_threshold
from nearkin.model.cross_validation import get_calibration, get_importances
from nearkin.model.ensemble import Model, get_fitted_model
from nearkin.model.output_guard import FileKind, check_outputs
from nearkin.preprocessing.dataset import Dataset
from nearkin.report.decision_regions import MAX_SEARCH_COST, plot_regions, select_column_pair
from nearkin.report.error_plots import (
    plot_calibration,
    plot_confusion,
    plot_error_curve,
    plot_precision_recall,
    plot_residuals,
    plot_roc,
)
from nearkin.report.plots import (
    parse_single_query,
    plot_column_importances,
    plot_rows,
    plot_rows_by_columns,
    resolve_axis_columns,
)

# The size of the example prediction's table. More neighbors would not fit the width of a phone.
MAX_EXAMPLE_NEIGHBORS, MAX_EXAMPLE_COLUMNS = 3, 7

# The size of the audited sample. It shrinks towards the minimum to stay within `MAX_SEARCH_COST`.
MAX_AUDITED_ROWS, MIN_AUDITED_ROWS = 25_000, 500

MAX_ROWS_PER_FINDING = 6

# In pixels. On a narrow page, each entry of a long legend takes its own line.
PLOT_HEIGHT, LEGEND_LINE_HEIGHT = 390, 20


class ExamplePrediction(NamedTuple):
    """One prediction, with the query and its highest-weighted neighbors formatted for a table."""

    query: Dataset
    name: str
    true_target: str | None  # None if the user supplied the query.
    prediction: str
    probability: float | None  # of the predicted class
    is_far: bool
    neighbor_names: list[str]  # This field and the next two have an item per displayed neighbor.
    weights: list[float]
    targets: list[str]
    weighted_row_count: int  # includes the rows that are not displayed
    columns: list[ColumnComparison]


def build_example_prediction(model: Model, query: Dataset | None) -> ExamplePrediction:
    """Predict `query` or, if it is None, a training row that is left out of its own neighbors."""
    training_indices, predictor, name, true_target = np.arange(len(model.dataset)), model, "the query", None
    format_target = get_target_formatter(model)
    if query is None:
        query_indices = _select_median_error_row(model)
        training_indices, query = np.delete(training_indices, query_indices), model.dataset.take(query_indices)
        predictor = model.build_submodel(training_indices, model.members)
        name = model.row_metadata.format_label(query_indices[0])
        (true_target,) = map(format_target, model.target.decode_labels(model.target.values[query_indices]).tolist())
    (explanation,) = explain_queries(predictor, query)
    row_indices, weights, neighbor_count = explanation.weighted_rows
    top_indices = training_indices[row_indices[: min(MAX_EXAMPLE_NEIGHBORS, neighbor_count)]]
    return ExamplePrediction(
        query=query,
        name=name,
        true_target=true_target,
        prediction=format_target(explanation.prediction),
        probability=None if explanation.probabilities is None else explanation.probabilities[explanation.prediction],
        is_far=true_target is None and explanation.far,
        neighbor_names=[*map(model.row_metadata.format_label, top_indices)],
        weights=weights[: len(top_indices)].tolist(),
        targets=[*map(format_target, model.target.decode_labels(model.target.values[top_indices]).tolist())],
        weighted_row_count=len(row_indices),
        columns=compare_columns(model, query, top_indices, rank_columns_by_importance(model)[:MAX_EXAMPLE_COLUMNS]),
    )


def _select_median_error_row(model: Model) -> np.ndarray:
    """Return, in an array, the index of a representative held-out row: near the median error, few missing values."""
    calibration_set, target = get_calibration(model), model.target
    if target.classes is None:
        errors = np.abs(target.values[calibration_set.rows] - calibration_set.y_pred)
    else:
        errors = -calibration_set.conformal_statistics
    middle, radius = len(errors) // 2, len(errors) // 50
    candidates = calibration_set.rows[np.argsort(errors, kind="stable")[middle - radius : middle + radius + 1]]
    return np.asarray(candidates[[np.isnan(model.dataset.values[candidates]).sum(axis=1).argmin()]])


def write_report(
    model: object, path: str | PathLike[str], columns: Iterable[str | int] | None = None, query: Any = None
) -> None:
    """Write an HTML page that works offline, with the model's description, expected error, plots and audit.

    Parameters
    ----------
    model : AutoKNNClassifier or AutoKNNRegressor
        A fitted estimator.
    path : str or path-like
        The file to write. It contains some of the training rows. An existing file is replaced only if it is HTML.
    columns : iterable of str or int, optional
        Two columns to use as axes for the rows and the predictions, as for `plot_regions`. By default, two of the
        most important columns.
    query : frame, array or list of rows, optional
        One row, as for `predict`. The report explains its prediction, and marks it among the rows. By default, a
        training row is predicted from the others.

    Examples
    --------
    >>> from nearkin import AutoKNNRegressor
    >>> from nearkin.report import write_report
    >>> model = AutoKNNRegressor(plain=True).fit([[x] for x in range(30)], range(30))
    >>> write_report(model, "report.html")
    """
    model = get_fitted_model(model)
    check_outputs([(Path(path), FileKind.PAGE)])
    column_pair = resolve_axis_columns(model, columns)
    if columns is not None and not len(column_pair) == len(set(column_pair)) == 2:
        raise ValueError("The report requires 2 different columns as the axes of its plots.")
    column_pair = column_pair or select_column_pair(model)
    example = build_example_prediction(model, None if query is None else parse_single_query(model, query))
    max_audited_rows = int(np.clip(MAX_SEARCH_COST / model.dataset.values.size, MIN_AUDITED_ROWS, MAX_AUDITED_ROWS))
    audit_result = audit_model(model, model.sample_row_indices(max_audited_rows))
    is_regression = model.target.classes is None
    if column_pair:
        figures = [
            plot_rows_by_columns(model, column_pair, example.query, example.name),
            plot_regions(model, column_pair),
        ]
    else:
        figures = [plot_rows(model)]
    figures.append(plot_residuals(model) if is_regression else plot_confusion(model))
    if model.errors_by_k:
        figures.append(plot_error_curve(model))
    if ranking := build_held_out_ranking(model):
        figures += [plot_precision_recall(model), plot_roc(model), plot_calibration(model)]
    if get_importances(model) is not None:
        figures.append(plot_column_importances(model))
    calibration_set = get_calibration(model)
    errors = (
        summarize_errors(model.target.take(calibration_set.rows), calibration_set.y_pred) if is_regression else None
    )
    error_scale = (errors and (errors.median or errors.mae)) or np.std(model.target.values)
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("nearkin.report", "."),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {
        "printable": escape_control_characters,
        "truncate_text": truncate_text,
        "format_count": format_count,
        "format_list": format_list,
        "format_error": make_number_formatter([error_scale], averaged=True),
        "format_percent": "{:.1%}".format,
        "format_integer": "{:,}".format,
    }
    page = environment.get_template("page.html").render(
        **_build_model_context(model),
        top_columns=get_top_column_names(model),
        regression_errors=errors,
        example=example,
        cards=[*map(_build_plot_card, figures)],
        ranking=ranking,
        ranking_scores=[*estimate_ranking_scores(model).values()],
        audited_count=len(audit_result.row_indices),
        leak_warning=audit_result.leaks and audit_result.format_leak_summary(),
        findings=audit_result.build_findings(MAX_ROWS_PER_FINDING),
        script=get_plotlyjs(),
        version=__version__,
    )
    with open_atomic(Path(path)) as file:
        file.write(page.encode(errors="backslashreplace"))


def _build_model_context(model: Model) -> dict[str, Any]:
    """Return the template variables that describe `model`, so that templates depend on none of its attribute names."""
    target, calibration_set, forward = model.target, get_calibration(model), summarize_forward_validation(model)
    return {
        "target_name": target.name,
        "classes": target.classes,
        "threshold": target.threshold,
        "threshold_rule": target.threshold and describe_threshold(target),
        "source_file": model.row_metadata.file_name,
        "row_count": len(model.dataset),
        "column_count": len(model.dataset.schema),
        "dropped_columns": model.dataset.dropped_columns,
        "has_importances": get_importances(model) is not None,
        "expected_error": calibration_set.error,
        "held_out_count": len(calibration_set.rows),
        "is_outdated": calibration_set.is_outdated,
        "candidates": model.weighted_candidates,
        "forward": forward
        and {
            "column_name": forward.column_name,
            "last_date": forward.last_date,
            "horizon": forward.horizon_text,
            "error": forward.calibration_set.error,
            "candidates": forward.model.weighted_candidates,
        },
    }


def _build_plot_card(figure: go.Figure) -> dict[str, Any]:
    """Serialize `figure`, and move its titles into the HTML, which wraps text that plotly would clip."""
    title = figure.layout.title
    titles = title.text.removeprefix("<b>").removesuffix("</b>"), title.subtitle.text
    legend = {"orientation": "h", "x": 0, "y": 1.01, "yanchor": "bottom"}
    figure.layout.title = None
    entry_count = sum(trace.showlegend is not False and trace.name is not None for trace in figure.data)
    height = (figure.layout.height or PLOT_HEIGHT) + LEGEND_LINE_HEIGHT * entry_count * (entry_count > 4)
    figure.update_layout(margin={"t": 28}, height=height, legend=legend)
    return {"titles": [*map(html.unescape, titles)], "figure": json.loads(figure.to_json())}
