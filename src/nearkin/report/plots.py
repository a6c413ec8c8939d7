"""Plots of a model's training rows and columns, and the colors, layout and text escaping that all plots use."""

import html
from collections.abc import Iterable, Sequence
from typing import Any, Literal

import numpy as np
import plotly.graph_objects as go

from nearkin._logging import escape_control_characters, format_count
from nearkin.inspection.column_profile import (
    decode_column,
    format_value,
    get_column_profile,
    get_column_weights,
    truncate_label,
)
from nearkin.model.cross_validation import get_importances
from nearkin.model.ensemble import Model, get_fitted_model, get_table_index
from nearkin.model.importance import NO_IMPORTANCES_MESSAGE, get_loss_title
from nearkin.preprocessing.column_names import find_column, to_column_tuple
from nearkin.preprocessing.column_types import NumberColumn
from nearkin.preprocessing.dataframes import read_query_dataset
from nearkin.preprocessing.dataset import Dataset
from nearkin.preprocessing.target import Target

# The first seven are the Okabe-Ito palette, which is safe for color blindness.
COLORS = (
    *("#0072b2", "#e69f00", "#009e73", "#cc79a7", "#56b4e9", "#d55e00", "#c9b800"),
    *("#5d3a9b", "#8c564b", "#1b1b1b", "#a6d854", "#fb8072"),
)
GREY, LIGHT_BLUE, COLOR_SCALE = "#9aa4af", "#bcd9ec", "Viridis"

QUERY_MARKER = {"symbol": "star", "size": 20, "color": "black", "line": {"width": 1.5, "color": "white"}}

# More markers overlap, and slow the page down.
MAX_SCATTER_POINTS = 2500

# The maximum offset of a marker along a categorical axis. Without it, the rows of a category would coincide.
MAX_JITTER = 0.25

# Limits that keep the text of a plot legible. The length is in characters.
MAX_BARS, MAX_CATEGORY_TICKS, MAX_LABEL_LENGTH = 16, 30, 36


def escape_label(value: object) -> str:
    """Truncate and escape `value`, because plotly parses tags, entities, %{fields} and, in a notebook, $formulas$."""
    text = truncate_label(escape_control_characters(str(value)), MAX_LABEL_LENGTH)
    return html.escape(text, quote=False).replace("%", "&#37;").replace("$", "&#36;")


def group_rare_classes(target: Target, max_classes: int = len(COLORS)) -> tuple[np.ndarray, list[str]]:
    """Return each class's display index, and the labels. Classes beyond the `max_classes` most frequent share one."""
    classes = np.asarray(target.classes)
    if len(classes) <= max_classes:
        return np.arange(len(classes)), [*map(escape_label, classes)]
    frequent = np.sort(np.argsort(-np.bincount(target.values, minlength=len(classes)), kind="stable")[:max_classes])
    display_indices = np.full(len(classes), max_classes)
    display_indices[frequent] = np.arange(max_classes)
    return display_indices, [*map(escape_label, classes[frequent]), f"{len(classes) - max_classes:,} more"]


def get_class_color(display_index: int) -> str:
    return COLORS[display_index] if display_index < len(COLORS) else GREY


def build_category_ticks(labels: list[str]) -> dict[str, Any]:
    """Put `labels` on a numeric axis. On a category axis, plotly would merge equal labels and parse some as dates."""
    return {"tickvals": list(range(len(labels))), "ticktext": labels, "showgrid": False}


def create_figure(traces: list[Any], title: str, subtitle: str, **layout: Any) -> go.Figure:
    """Create a figure of `traces` in the common style, which `layout` overrides."""
    axis = {
        "gridcolor": "#e9edf1",
        "zeroline": False,
        "automargin": True,
        "linecolor": "#c5ccd3",
        "title": {"standoff": 8},
    }
    defaults = {
        "font": {"family": "system-ui, -apple-system, 'Segoe UI', sans-serif", "size": 13, "color": "#24303c"},
        "plot_bgcolor": "white",
        "xaxis": axis,
        "yaxis": axis,
        "margin": {"t": 84, "l": 16, "r": 16, "b": 16},
        "legend": {"itemsizing": "constant"},
        "height": 440,
    }
    heading = {"text": f"<b>{title}</b>", "subtitle": {"text": subtitle, "font": {"color": "#5b6875"}}, "x": 0.02}
    return go.Figure(traces, {"template": {"layout": defaults}, "title": {**heading, "font": {"size": 17}}, **layout})


def resolve_axis_columns(model: Model, columns: Iterable[str | int] | None) -> list[int]:
    """Return the indices of `columns`, given by name or index. Raise `ValueError` for a text or vector column."""
    indices = [find_column(column, model.dataset.names) for column in to_column_tuple(columns)]
    if invalid := [model.dataset.names[i] for i in indices if get_column_profile(model).is_feature_column[i]]:
        raise ValueError(f"The column {invalid[0]!r} holds texts or vectors, so it has no axis. Choose another column.")
    return indices


def count_plottable_columns(model: Model) -> int:
    """Return the number of columns that can be an axis: all but texts and vectors."""
    return int(np.count_nonzero(~get_column_profile(model).is_feature_column))


def build_coordinates_and_axes(
    model: Model, row_indices: np.ndarray, column_indices: list[int]
) -> tuple[list[np.ndarray], list[dict[str, Any]]]:
    """Return the rows' coordinates and an axis for each of `column_indices`. A single column gets a jitter axis too."""
    coordinates = [*model.dataset.values[row_indices][:, column_indices].T]
    axes = [_build_axis(model, index) for index in column_indices]
    if len(column_indices) == 1:
        return [*coordinates, np.random.default_rng(0).random(len(row_indices))], [*axes, {"visible": False}]
    return coordinates, axes


def _build_axis(model: Model, column_index: int) -> dict[str, Any]:
    column, sample = model.dataset.schema[column_index], get_column_profile(model).sorted_samples[column_index]
    axis: dict[str, Any] = {"title": escape_label(column.name)}
    if column.levels:
        if len(column.levels) <= MAX_CATEGORY_TICKS:
            axis |= build_category_ticks([*map(escape_label, column.levels)])
    elif type(column) is not NumberColumn and len(sample):
        tick_values = np.unique(sample[np.searchsorted(sample, np.linspace(sample[0], sample[-1], 5))])
        axis |= {"tickvals": tick_values, "ticktext": [*map(format_value, decode_column(column, tick_values, sample))]}
    return axis


def plot_rows(
    model: object, columns: Iterable[str | int] | None = None, dimensions: Literal[2, 3] = 2, query: Any = None
) -> go.Figure:
    """Plot up to 2,500 training rows, coloured by their target.

    Parameters
    ----------
    model : AutoKNNClassifier or AutoKNNRegressor
        A fitted estimator.
    columns : iterable of str or int, optional
        Two or three columns to use as axes, each by its name, or its zero-based index among the columns that the
        model uses. By default, the principal axes of the model's `transform`, or all columns if there are no more
        than `dimensions`.
    dimensions : {2, 3}, default=2
        The number of axes, if `columns` is not given.
    query : frame, array or list of rows, optional
        One row, as for `predict`, to mark with a star. It requires `columns`, unless the plot shows all columns.

    Returns
    -------
    plotly.graph_objects.Figure
    """
    model = get_fitted_model(model)
    column_count = len(model.dataset.schema)
    column_indices = resolve_axis_columns(model, columns) or (
        [*range(column_count)] if count_plottable_columns(model) == column_count <= dimensions else []
    )
    if (axis_count := len(column_indices) if columns is not None else dimensions) not in (2, 3):
        raise ValueError(f"The plot requires 2 or 3 columns or dimensions; got {axis_count!r}.")
    if query is not None and not column_indices:
        raise ValueError("`query` requires real columns as axes, not a projection. Pass 2 or 3 as `columns`.")
    if column_indices:
        return plot_rows_by_columns(model, column_indices, None if query is None else parse_single_query(model, query))
    row_indices = model.sample_row_indices(MAX_SCATTER_POINTS)
    coordinates = [*_compute_principal_components(model, row_indices, int(dimensions)).T]
    axes = [{"title": f"direction {index + 1}", "showticklabels": False} for index in range(len(coordinates))]
    description = f"a projection of {format_count(column_count, 'column')}, as the model weighs them"
    return _create_scatter_plot(model, row_indices, coordinates, axes, description)


def parse_single_query(model: Model, raw_query: Any) -> Dataset:
    """Parse `raw_query` as `predict` does. Raise `ValueError` unless it has exactly one row."""
    query = raw_query if isinstance(raw_query, Dataset) else read_query_dataset(raw_query, model.dataset)
    if len(query) != 1:
        raise ValueError(f"The query must be one row, not {len(query):,}.")
    return query


def plot_rows_by_columns(
    model: Model, column_indices: list[int], query: Dataset | None, query_name: str = "the query"
) -> go.Figure:
    """Plot the rows that have no missing value in `column_indices`, and mark `query` if it is given."""
    row_indices, column_count = model.sample_row_indices(MAX_SCATTER_POINTS), len(model.dataset.schema)
    row_indices = row_indices[~np.isnan(model.dataset.values[row_indices][:, column_indices]).any(axis=1)]
    coordinates, axes = build_coordinates_and_axes(model, row_indices, column_indices)
    rng, axis_count = np.random.default_rng(1), len(column_indices)
    for axis_index, column_index in enumerate(column_indices):
        if model.dataset.schema[column_index].levels:
            coordinates[axis_index] = coordinates[axis_index] + rng.uniform(-MAX_JITTER, MAX_JITTER, len(row_indices))
    description = "along all columns" if axis_count == column_count else f"along {axis_count} of {column_count} columns"
    if query is None:
        return _create_scatter_plot(model, row_indices, coordinates, axes, description)
    point, name = query.values[0, column_indices].tolist() + [0.5] * (axis_count == 1), escape_label(query_name)
    if np.isnan(point).any():
        description += f"; {name} lacks a value here, so it is not marked"
        return _create_scatter_plot(model, row_indices, coordinates, axes, description)
    query_trace = (go.Scatter if len(point) == 2 else go.Scatter3d)(
        **{axis: [value] for axis, value in zip("xyz", point, strict=False)},
        name=name,
        mode="markers",
        marker=QUERY_MARKER if len(point) == 2 else {"symbol": "diamond", "size": 7, "color": QUERY_MARKER["color"]},
        hoverinfo="name",
        showlegend=False,
    )
    description += f"; the black mark is {name}"
    return _create_scatter_plot(model, row_indices, coordinates, axes, description).add_trace(query_trace)


def _create_scatter_plot(
    model: Model, row_indices: np.ndarray, coordinates: list[np.ndarray], axes: list[dict[str, Any]], description: str
) -> go.Figure:
    layout, row_count = dict(zip(("xaxis", "yaxis", "zaxis"), axes, strict=False)), len(row_indices)
    total_text = f" of {len(model.dataset):,}" if row_count < len(model.dataset) else ""
    return create_figure(
        build_row_traces(model, row_indices, coordinates, marker_size=6 if row_count < 1200 else 5),
        f"The rows by {escape_label(model.target.name)}",
        f"{format_count(row_count, 'row')}{total_text}; {description}",
        **(layout if len(axes) == 2 else {"scene": layout, "height": 600}),
    )


def _compute_principal_components(model: Model, row_indices: np.ndarray, component_count: int) -> np.ndarray:
    """Project the rows at `row_indices` on the principal axes of the space that `transform` returns."""
    points = get_table_index(model).member.source.get_rows()[row_indices]
    points = np.clip(points, *np.quantile(points, [0.002, 0.998], axis=0, method="nearest"))
    points -= points.mean(axis=0)
    points /= np.abs(points).max() or 1
    basis = points @ np.random.default_rng(0).normal(size=(points.shape[1], 4 * component_count))
    for _ in range(4):  # Subspace iteration is fast for any number of columns.
        basis = np.linalg.qr(points @ (points.T @ basis))[0]
    left_vectors, singular_values, _ = np.linalg.svd(basis.T @ points, full_matrices=False)
    coordinates = (basis @ left_vectors * singular_values)[:, :component_count]
    return np.pad(coordinates, ((0, 0), (0, component_count - coordinates.shape[1])))


def build_row_traces(
    model: Model, row_indices: np.ndarray, coordinates: Sequence[np.ndarray], marker_size: int, outline_width: float = 0
) -> list[Any]:
    """Build scatter traces of `row_indices`: one per class, or a single one colored by a numeric target."""
    target = model.target
    row_names = np.array([escape_label(model.row_metadata.format_label(index)) for index in row_indices], object)
    marker = {
        "size": marker_size if len(coordinates) == 2 else 3,
        "opacity": 0.95 if outline_width else 0.75,
        "line": {"width": outline_width, "color": "white"},
    }

    def build_trace(selection: np.ndarray | slice, style: dict[str, Any], **options: Any) -> Any:
        by_axis = {axis: values[selection] for axis, values in zip("xyz", coordinates, strict=False)}
        trace_type = go.Scatter if len(coordinates) == 2 else go.Scatter3d
        return trace_type(**by_axis, mode="markers", hoverinfo="text", marker=marker | style, **options)

    if target.classes is None:
        values = target.values[row_indices]
        colors = {"color": values, "colorscale": COLOR_SCALE, "showscale": True, "colorbar": {"thickness": 12}}
        low, high = compute_color_range(model)
        texts = [f"{name}: {format_value(value)}" for name, value in zip(row_names, values, strict=True)]
        return [build_trace(slice(None), colors | {"cmin": low, "cmax": high}, hovertext=texts, showlegend=False)]
    display_indices, labels = group_rare_classes(target)
    return [
        build_trace(mask, {"color": get_class_color(index)}, name=label, hovertext=[*row_names[mask] + f": {label}"])
        for index, label in enumerate(labels)
        if (mask := display_indices[target.values[row_indices]] == index).any()
    ]


def compute_color_range(model: Model) -> np.ndarray:
    """Return the bounds of the color scale: the 1st and 99th percentiles of the target, which exclude outliers."""
    return np.asarray(np.quantile(model.target.values[model.sample_row_indices(MAX_SCATTER_POINTS)], [0.01, 0.99]))


def plot_column_importances(model: object) -> go.Figure:
    """Plot permutation importances: the increase in held-out error when each column is shuffled.

    These are the largest 16 of `column_importances_`, with their standard errors.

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
        If the model has no `column_importances_`.
    """
    model = get_fitted_model(model)
    if (importances := get_importances(model)) is None:
        raise ValueError(NO_IMPORTANCES_MESSAGE)
    order = importances.ranked_columns[:MAX_BARS]
    bars = go.Bar(
        x=importances.loss_increases[order],
        error_x={"array": importances.standard_errors[order], "color": GREY, "thickness": 1},
        marker={"color": [COLORS[0] if importances.is_significant(index) else LIGHT_BLUE for index in order]},
    )
    x_axis = {"title": f"rise in {get_loss_title(model.target)}", "zerolinecolor": GREY}
    subtitle = "On held-out rows, when it is shuffled; pale ones may be chance"
    return _create_bar_plot(model, order, bars, "How much each column counts", subtitle, x_axis)


def plot_column_weights(model: object) -> go.Figure:
    """Plot each column's weight in the distance between rows, for the 16 largest.

    A column with a large weight need not improve the predictions: see `plot_column_importances`.

    Parameters
    ----------
    model : AutoKNNClassifier or AutoKNNRegressor
        A fitted estimator.

    Returns
    -------
    plotly.graph_objects.Figure
    """
    model = get_fitted_model(model)
    weights = get_column_weights(model)
    order = np.argsort(-weights, kind="stable")[:MAX_BARS].tolist()
    bars = go.Bar(x=weights[order], marker={"color": COLORS[0]}, texttemplate="%{x:.0%}", textposition="outside")
    is_learned = any(member.embedding for member in model.members)
    subtitle = "Learned from the targets" if is_learned else "From the scaling alone"
    x_range = [0, 1.12 * (weights.max() or 1)]
    x_axis = {"title": "share of the distance between rows", "tickformat": ".0%", "range": x_range}
    return _create_bar_plot(model, order, bars, "Each column's weight in the distance", subtitle, x_axis)


def _create_bar_plot(
    model: Model, column_indices: list[int], bars: go.Bar, title: str, subtitle: str, x_axis: dict[str, Any]
) -> go.Figure:
    names, bar_count = model.dataset.names, len(column_indices)
    y_ticks = build_category_ticks([escape_label(names[index]) + " " for index in column_indices])
    return create_figure(
        [bars.update(orientation="h", hoverinfo="x", cliponaxis=False)],
        title,
        subtitle + (f"; the first {bar_count} of {len(names):,}" if bar_count < len(names) else ""),
        xaxis=x_axis,
        yaxis={"autorange": "reversed", "ticksuffix": " ", **y_ticks},
    )
