"""The plot of a model's predictions over a grid of two columns, and the default selection of those columns."""

from collections.abc import Iterable
from dataclasses import replace
from itertools import combinations

import numpy as np
import plotly.graph_objects as go

from nearkin._logging import format_count
from nearkin.inspection.column_profile import get_column_profile, rank_columns_by_importance
from nearkin.metrics.scorers import AUC, get_scorers
from nearkin.model.ensemble import Model, cache_per_model, get_fitted_model
from nearkin.model.member import EnsembleMember, MetricSpaceConfig
from nearkin.neighbors.aggregation import LOCAL_DISPERSION
from nearkin.neighbors.weights import Weighting
from nearkin.preprocessing.column_types import NumberColumn
from nearkin.preprocessing.target import uses_ranking_metric
from nearkin.report.plots import (
    COLOR_SCALE,
    build_coordinates_and_axes,
    build_row_traces,
    compute_color_range,
    count_plottable_columns,
    create_figure,
    get_class_color,
    group_rare_classes,
    resolve_axis_columns,
)
from nearkin.search import Index

# The rows and the columns on which pairs of columns are evaluated. Larger values select better, and take longer.
PAIR_SELECTION_ROWS, MAX_CANDIDATE_COLUMNS = 2000, 6

# The limit on queries x training rows x columns, which bounds the time of a search.
MAX_SEARCH_COST = 1.5e10

# Grid points per axis. The grid shrinks towards the minimum to stay within `MAX_SEARCH_COST`.
MAX_GRID_SIZE, MIN_GRID_SIZE = 80, 24

# The cost assumes at least this many training rows. Otherwise the grid of a short, wide table would need far more
# memory than the table.
MIN_COST_ROWS = 1500

# The number of training rows that are drawn over the regions, and that determine where the plot fades.
MAX_OVERLAY_ROWS, FADE_SAMPLE_ROWS = 500, 2000

# Fading starts at this distance from the nearest row, as a fraction of an axis, and is complete at twice that.
FADE_START_DISTANCE = 0.06


@cache_per_model
def select_column_pair(model: Model) -> list[int]:
    """Return the two important columns that predict best on their own, preferring continuous columns."""
    schema, profile = model.dataset.schema, get_column_profile(model)
    plottable = [index for index in rank_columns_by_importance(model).tolist() if not profile.is_feature_column[index]]
    continuous = [
        index
        for index in plottable
        if not schema[index].is_nominal and len(np.unique(profile.sorted_samples[index])) > 4
    ]
    if len(continuous) <= 2:
        return sorted([*dict.fromkeys(continuous + plottable)][:2])
    row_indices = model.sample_row_indices(PAIR_SELECTION_ROWS)
    dataset, y_true = model.dataset.take(row_indices), model.target.take(row_indices)
    space = MetricSpaceConfig(metric="euclidean", scale="quantile", ties="fair")
    weights = {Weighting(LOCAL_DISPERSION.k, "rank"): 1}
    scorer = AUC if uses_ranking_metric(y_true) else get_scorers(y_true)[0]

    def compute_loss(pair: tuple[int, int]) -> float:
        # Treat both as plain numbers, because a latitude or a longitude cannot be encoded alone.
        pair_schema = tuple(NumberColumn(schema[index].name) for index in pair)
        pair_dataset = replace(dataset, schema=pair_schema, values=dataset.values[:, pair].copy())
        member = EnsembleMember(dataset=pair_dataset, target=y_true, space=space, ensemble_weights=weights)
        return scorer.compute_loss(member.predict_outputs(np.arange(len(row_indices)), [weights])[0], y_true)

    return sorted(min(combinations(continuous[:MAX_CANDIDATE_COLUMNS], 2), key=compute_loss))


def plot_regions(model: object, columns: Iterable[str | int] | None = None) -> go.Figure:
    """Plot the prediction across two columns, with each other column at its median or most frequent category.

    Parameters
    ----------
    model : AutoKNNClassifier or AutoKNNRegressor
        A fitted estimator.
    columns : iterable of str or int, optional
        Two columns, each by its name, or its zero-based index among the columns that the model uses. By default, two
        of the most important columns.

    Returns
    -------
    plotly.graph_objects.Figure
    """
    model = get_fitted_model(model)
    schema, column_indices = model.dataset.schema, resolve_axis_columns(model, columns) or select_column_pair(model)
    if not (axis_count := len(column_indices)):
        raise ValueError("The model has only text or vector columns, so there is no axis to plot regions on.")
    if axis_count != min(2, count_plottable_columns(model)) or len(set(column_indices)) < axis_count:
        raise ValueError("`columns` must name 2 different columns.")
    cost_per_query = max(len(model.dataset), MIN_COST_ROWS) * len(schema)
    grid_size = int(np.clip(np.sqrt(MAX_SEARCH_COST / cost_per_query), MIN_GRID_SIZE, MAX_GRID_SIZE))
    grid_axes = [_compute_grid_axis(model, index, grid_size) for index in column_indices]
    grid, grid_width = np.column_stack([values.ravel() for values in np.meshgrid(*grid_axes)]), len(grid_axes[0])
    is_categorical, samples = (column.is_nominal for column in schema), get_column_profile(model).sorted_samples
    query_values = np.tile([*map(_compute_mode_or_median, is_categorical, samples, strict=True)], (len(grid), 1))
    query_values[:, column_indices] = grid
    predictions = model.target.apply_decision_rule(model.predict_outputs(replace(model.dataset, values=query_values)))
    layers = [
        _build_prediction_layer(model, predictions.reshape(-1, grid_width)),
        _build_fade_layer(model, column_indices, grid, grid_width),
    ]

    row_indices = model.sample_row_indices(MAX_OVERLAY_ROWS)
    coordinates, axes = build_coordinates_and_axes(model, row_indices, column_indices)
    for axis, values in zip(axes, grid_axes, strict=False):
        half_step = (values[1] - values[0]) / 2 if len(values) > 1 else 0.5
        axis |= {"range": [values[0] - half_step, values[-1] + half_step], "showgrid": False}
    x, y = grid_axes if axis_count == 2 else (grid_axes[0], np.array([0.5]))
    row_traces = build_row_traces(model, row_indices, coordinates, marker_size=6, outline_width=0.7)
    fixed_count = len(schema) - axis_count
    scope = (
        f"A slice, with {format_count(fixed_count, 'other column')} held typical"
        if fixed_count
        else "Across all columns"
    )
    return create_figure(
        [*(layer.update(x=x, y=y, showscale=False) for layer in layers), *row_traces],
        "Regression surface" if model.target.classes is None else "Decision regions",
        f"{scope}; pale where there are no rows",
        xaxis=axes[0],
        yaxis=axes[1],
    )


def _compute_mode_or_median(is_categorical: bool, sorted_values: np.ndarray) -> float:
    if not (count := len(sorted_values)):
        return np.nan
    return float(np.bincount(sorted_values.astype(np.int64)).argmax() if is_categorical else sorted_values[count // 2])


def _compute_grid_axis(model: Model, column_index: int, grid_size: int) -> np.ndarray:
    """Return the grid's coordinates in one column. They exclude outliers, which would compress the other values."""
    column, sample = model.dataset.schema[column_index], get_column_profile(model).sorted_samples[column_index]
    if column.levels:
        return np.arange(min(len(column.levels), grid_size), dtype=np.float64)
    low, high = np.quantile(sample, [0.002, 0.998]) if len(sample) else (0, 0)
    margin = 0.03 * (high - low) or 0.5
    return np.linspace(low - margin, high + margin, grid_size)


def _build_prediction_layer(model: Model, predictions: np.ndarray) -> go.Heatmap:
    if model.target.classes is None:
        low, high = compute_color_range(model)
        hover = "predicted: %{z:.5~g}<extra></extra>"
        return go.Heatmap(z=predictions, zmin=low, zmax=high, colorscale=COLOR_SCALE, opacity=0.85, hovertemplate=hover)
    display_indices, labels = group_rare_classes(model.target)
    z, class_count = display_indices[predictions], len(labels)
    scale = [[(index + edge) / class_count, get_class_color(index)] for index in range(class_count) for edge in (0, 1)]
    return go.Heatmap(z=z, zmin=-0.5, zmax=class_count - 0.5, colorscale=scale, opacity=0.25, hoverinfo="skip")


def _build_fade_layer(model: Model, column_indices: list[int], grid: np.ndarray, grid_width: int) -> go.Heatmap:
    """Build a white layer whose opacity increases with the distance from `grid` to the nearest training row."""
    points = model.dataset.values[model.sample_row_indices(FADE_SAMPLE_ROWS)][:, column_indices]
    points, extents = points[~np.isnan(points).any(axis=1)], np.array([extent or 1 for extent in np.ptp(grid, axis=0)])
    distances = Index(points / extents).query(grid / extents)[0] if len(points) else np.zeros(len(grid))
    opacity = (distances.reshape(-1, grid_width) / FADE_START_DISTANCE - 1).clip(0, 1).astype(np.float32)
    white_scale = [[0, "rgba(255,255,255,0)"], [1, "rgba(255,255,255,0.65)"]]
    return go.Heatmap(z=opacity, zmin=0, zmax=1, colorscale=white_scale, hoverinfo="skip")
