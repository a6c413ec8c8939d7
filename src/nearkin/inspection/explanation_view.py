"""Rendering of an explanation, as text for a terminal and as HTML for a notebook or a standalone page.

Both formats lay out an `ExplanationSummary`, whose wording assumes no knowledge of k-NN. The HTML adds an SVG plot of
the target against one column; it has no script and loads no resources. In the text format, user strings are wrapped in
`Text`, which rich never parses as markup.
"""

import io
import math
from collections.abc import Callable, Iterator, Sequence
from functools import cache
from typing import Any, NamedTuple

import jinja2
import numpy as np
from rich import box
from rich.console import Console, RenderableType
from rich.table import Table
from rich.text import Text

from nearkin._formatting import make_number_formatter
from nearkin._logging import escape_control_characters, format_count, format_list, truncate_text
from nearkin.inspection.attribution import Attribution
from nearkin.inspection.column_profile import (
    decode_column,
    format_series,
    format_value,
    get_column_profile,
    get_target_formatter,
    rank_columns_by_weight,
    truncate_label,
)
from nearkin.metrics.thresholds import describe_threshold
from nearkin.model.cross_validation import predict_intervals, predict_label_sets
from nearkin.model.ensemble import Model
from nearkin.preprocessing.column_types import DateColumn, NumberColumn
from nearkin.preprocessing.dataset import Dataset

DEFAULT_TOP_ROWS, MAX_DISPLAYED_COLUMNS, MAX_DISPLAYED_CLASSES = 5, 12, 4

QUERY_LABEL, WEIGHT_LABEL = "this case", "counts for"

# The coverage of prediction intervals and label sets.
DEFAULT_COVERAGE_LEVEL = 0.9

# The maximum number of explanations on a page, and in a notebook cell.
MAX_PAGE_EXPLANATIONS, MAX_NOTEBOOK_EXPLANATIONS = 100, 10

# More markers overlap, and each discloses two values of a training row.
MAX_MARKERS = 30

# In pixels: the size of the plot, the margins for its labels, and the minimum height per class.
PLOT_WIDTH, PLOT_HEIGHT = 560, 300
MARGIN_LEFT, MARGIN_RIGHT, MARGIN_TOP, MARGIN_BOTTOM = 120, 36, 30, 48
MIN_CLASS_HEIGHT = 26

# In characters. A longer class label would not fit in `MARGIN_LEFT`.
MAX_TICK_LABEL_LENGTH = 15

Ticks = list[tuple[float, str]]


class ColumnComparison(NamedTuple):
    """One column's formatted values: the query's, and then those of the displayed rows."""

    name: str
    cells: list[str]
    is_dissimilar: list[bool]
    is_long: bool  # True for texts and vectors.


class ExplanationSummary(NamedTuple):
    """The strings of an explanation, with user text unescaped. Table rows start with the query's cell."""

    target_name: str
    prediction: str
    probabilities: str  # of the most probable classes
    threshold_rule: str  # Empty if the most probable class is always the prediction.
    far_warning: str
    method: str
    row_names: list[str]
    metadata: list[tuple[str, list[str]]]  # Each row's weight and, if it is named by an ID, its line number.
    targets: list[str]
    columns: list[ColumnComparison]  # by descending weight in the distance
    hidden_column_count: int
    remainder: str  # The contribution of the rows that are not displayed.

    def format_legend(self, marker: str) -> str:
        """Return the table's legend, in which `marker` denotes a dissimilar cell. Long cells are never marked."""
        marker_note = ""
        if any(any(column.is_dissimilar) for column in self.columns if not column.is_long):
            marker_note = f"{marker} differs clearly from {QUERY_LABEL}. "
        hidden_note = f", and {self.hidden_column_count:,} more are not shown" * bool(self.hidden_column_count)
        return f"{marker_note}What counts most in finding similar rows comes first{hidden_note}."


def summarize_explanation(explanation: Attribution, top: int) -> ExplanationSummary:
    """Build the strings of `explanation`, with a table of its `top` neighbors."""
    model, (row_indices, weights, neighbor_count) = explanation.model, explanation.weighted_rows
    top, row_metadata, classes = min(top, neighbor_count), model.row_metadata, model.target.classes
    column_order = _rank_scenario_columns(explanation)
    metadata = [(WEIGHT_LABEL, ["", *(f"{weight:.1%}" for weight in weights[:top])])]
    if row_metadata.ids is not None and row_metadata.line_numbers is not None:
        metadata.insert(0, ("in the file", ["", *map(row_metadata.format_line, row_indices[:top])]))
    return ExplanationSummary(
        target_name=model.target.name,
        prediction=get_target_formatter(model)(explanation.prediction),
        probabilities="" if classes is None else _format_class_weights(classes, explanation.output),
        threshold_rule="" if model.target.threshold is None else describe_threshold(model.target),
        far_warning=_format_far_warning(explanation) if explanation.far else "",
        method=_describe_method(explanation, top),
        row_names=[QUERY_LABEL, *map(row_metadata.format_short_label, row_indices[:top])],
        metadata=metadata,
        targets=["?", *map(get_target_formatter(model), explanation.targets[:top].tolist())],
        columns=compare_columns(model, explanation.query, row_indices[:top], column_order[:MAX_DISPLAYED_COLUMNS]),
        hidden_column_count=len(column_order[MAX_DISPLAYED_COLUMNS:]),
        remainder=_describe_remainder(explanation, top) if len(row_indices) > top else "",
    )


def compare_columns(
    model: Model, query: Dataset, row_indices: np.ndarray, column_indices: np.ndarray
) -> list[ColumnComparison]:
    """Compare one `query` with the training rows at `row_indices`, in each of `column_indices`."""
    values, profile = np.vstack([query.values, model.dataset.values[row_indices]]), get_column_profile(model)
    is_dissimilar = profile.is_dissimilar(values, values[[0] * len(values)], column_indices)
    return [
        ColumnComparison(
            name=query.schema[index].name,
            cells=format_series(decode_column(query.schema[index], values[:, index], profile.sorted_samples[index])),
            is_dissimilar=mask.tolist(),
            is_long=bool(profile.is_feature_column[index]),
        )
        for index, mask in zip(column_indices, is_dissimilar.T, strict=True)
    ]


def _rank_scenario_columns(explanation: Attribution) -> np.ndarray:
    """Return column indices by descending weight in the distance of the scenario that made the prediction."""
    return rank_columns_by_weight(explanation.model.select_scenario(explanation._scenario_index))


def _describe_method(explanation: Attribution, top: int) -> str:
    aggregation = "a weighted average of" if explanation.model.target.classes is None else "a vote among"
    text = f"The answer is {aggregation} known rows that are similar to {QUERY_LABEL}."
    if explanation.later:
        text += " It is later than all of them, so they are picked in the way that best predicted later rows."
    if len(explanation.weights) > top:
        text += " This one counts most:" if top == 1 else f" These {top} count most:"
    return text


def _format_class_weights(classes: np.ndarray, weights: np.ndarray) -> str:
    """List the `classes` with the largest `weights`, omitting those that round to 0.0%."""
    order = np.argsort(-weights, kind="stable")[:MAX_DISPLAYED_CLASSES]
    return ", ".join(
        f"{truncate_text(str(classes[index]))} {weights[index]:.1%}" for index in order if abs(weights[index]) >= 0.0005
    )


def _describe_remainder(explanation: Attribution, top: int) -> str:
    """Describe the total weight and the targets of the rows after the first `top`."""
    target, (row_indices, weights, _) = explanation.model.target, explanation.weighted_rows
    values, weights = target.values[row_indices[top:]], weights[top:]
    text = f"The other {format_count(len(values), 'row')} count{'s' * (len(values) == 1)} for {weights.sum():.1%}"
    if target.classes is None:
        low, high = map(get_target_formatter(explanation.model), (values.min(), values.max()))
        text += f", with {truncate_text(target.name)} {low if low == high else f'from {low} to {high}'}."
    else:
        class_weights = _format_class_weights(target.classes, np.bincount(values, weights, target.output_count))
        text += f": {class_weights}." if class_weights else "."
    if (explanation.weights < 0).any():
        text += (
            f" Some rows are subtracted, which adjusts the answer for how {QUERY_LABEL} differs from the similar ones."
        )
    return text


def _format_far_warning(explanation: Attribution) -> str:
    if explanation.outside:
        reason = f"It is far outside their range in {format_list(explanation.outside)}."
    elif get_column_profile(explanation.model).is_mostly_unmatched(explanation.query.values)[0]:
        reason = "Most of its values are missing or new."
    else:
        reason = f"Even the most similar is {explanation.remoteness:,.0f} times as far from it as is usual."
    return f"This case is far from all known rows, so the answer is a guess. {reason}"


class Marker(NamedTuple):
    x: float
    y: float
    radius: float
    rank: int  # The row's one-based number in the table, or 0 if it is not in the table.


class PlotLayout(NamedTuple):
    """The geometry of the SVG plot, in pixels from the top left corner."""

    x_title: str
    x_ticks: Ticks
    y_ticks: Ticks
    markers: list[Marker]  # by ascending weight, so that the largest is drawn on top
    query: tuple[float, float]
    interval: list[float]  # The two bounds of the prediction interval, or empty.
    bottom: int
    left: int = MARGIN_LEFT
    right: int = PLOT_WIDTH - MARGIN_RIGHT
    top: int = MARGIN_TOP
    width: int = PLOT_WIDTH


def _build_plot_layout(explanation: Attribution, top: int, interval: list[float]) -> PlotLayout:
    """Lay out the query, its prediction `interval`, and its neighbors, of which the first `top` are numbered."""
    target, (row_indices, weights, neighbor_count) = explanation.model.target, explanation.weighted_rows
    marker_count = min(max(MAX_MARKERS, top), neighbor_count)
    row_indices, weights = row_indices[:marker_count], weights[:marker_count]
    x_title, x_values, x_ticks = _select_x_axis(explanation, row_indices)
    if target.classes is None:
        y_values = np.concatenate([explanation.output, target.values[row_indices]])
        y_domain = np.append(y_values, interval)
        y_ticks, bottom = _compute_ticks(y_domain), PLOT_HEIGHT - MARGIN_BOTTOM
    else:
        predicted_class = target.classes.tolist().index(explanation.prediction)
        classes, bands = np.unique(np.append(predicted_class, target.values[row_indices]), return_inverse=True)
        y_values = -bands + 0.5 * ((np.arange(len(bands)) * 0.618 + 0.5) % 1 - 0.5)  # Jitter separates equal rows.
        labels = target.classes[classes].tolist()
        y_ticks = [(-band, truncate_label(str(label), MAX_TICK_LABEL_LENGTH)) for band, label in enumerate(labels)]
        y_domain = np.array([0.5, 0.5 - len(classes)])
        bottom = max(PLOT_HEIGHT - MARGIN_BOTTOM, MARGIN_TOP + MIN_CLASS_HEIGHT * len(classes))
    scale_x = _make_pixel_scale(x_values, MARGIN_LEFT, PLOT_WIDTH - MARGIN_RIGHT)
    scale_y = _make_pixel_scale(y_domain, bottom, MARGIN_TOP)
    radii = np.round(3 + 7 * np.sqrt(np.abs(weights) / np.abs(weights).max()), 1)
    radii[:top] = np.maximum(radii[:top], 7)  # large enough to contain the rank
    markers = [
        Marker(x=scale_x(x_values[rank]), y=scale_y(y_values[rank]), radius=radius, rank=rank * (rank <= top))
        for rank, radius in enumerate(radii, start=1)
    ]
    return PlotLayout(
        x_title=x_title,
        x_ticks=[(scale_x(value), text) for value, text in x_ticks],
        y_ticks=[(scale_y(value), text) for value, text in y_ticks],
        markers=[marker for marker in markers[::-1] if not math.isnan(marker.x)],
        query=(scale_x(x_values[0]), scale_y(y_values[0])),
        interval=[*map(scale_y, interval)],
        bottom=bottom,
    )


def _select_x_axis(explanation: Attribution, row_indices: np.ndarray) -> tuple[str, np.ndarray, Ticks]:
    """Return the title, the values of the query and of `row_indices`, and the ticks of the x axis.

    The axis is the highest-weighted number or date column that varies, or else each row's count of dissimilar values.
    """
    model, profile = explanation.model, get_column_profile(explanation.model)
    values = np.vstack([explanation.query.values, model.dataset.values[row_indices]])
    for index in _rank_scenario_columns(explanation):
        column, x_values = model.dataset.schema[index], values[:, index]
        if not isinstance(column, NumberColumn | DateColumn) or not (np.abs(x_values - x_values[0]) > 0).any():
            continue
        if isinstance(column, NumberColumn):
            return column.name, x_values, _compute_ticks(x_values)
        bounds = np.array([np.nanmin(x_values), np.nanmax(x_values)])
        labels = (format_value(date)[:16] for date in decode_column(column, bounds, profile.sorted_samples[index]))
        return column.name, x_values, [*zip(bounds, labels, strict=True)]
    counts = profile.is_dissimilar(values, values[[0] * len(values)], np.arange(values.shape[1])).sum(axis=1)
    ticks = [(value, text) for value, text in _compute_ticks(counts) if value % 1 == 0]
    return f"values that differ clearly from {QUERY_LABEL}", counts, ticks


def _compute_ticks(values: np.ndarray) -> Ticks:
    """Return a few ticks in the range of `values`, with a step of 1, 2 or 5 times a power of ten."""
    low, high = float(np.nanmin(values)), float(np.nanmax(values))
    if math.isclose(low, high, abs_tol=1e-300):
        return _label_ticks([low])
    exponent = math.floor(math.log10((high - low) / 5))
    step = next(size for factor in (1, 2, 5, 10, 20) if (high - low) / (size := factor * 10.0**exponent) <= 5)
    multiples = range(math.ceil(low / step), math.floor(high / step) + 1)
    return _label_ticks([round(multiple * step, -exponent) for multiple in multiples])


def _label_ticks(values: list[float]) -> Ticks:
    return [*zip(values, map(make_number_formatter(np.array(values)), values), strict=True)]


def _make_pixel_scale(values: np.ndarray, start: int, end: int) -> Callable[[float], float]:
    """Return a linear map from the range of `values`, padded at both ends, to the pixels from `start` to `end`."""
    low, high = float(np.nanmin(values)), float(np.nanmax(values))
    span = math.inf if math.isclose(low, high, abs_tol=1e-300) else 1.12 * (high - low)
    return lambda value: round((start + end) / 2 + float(value - (low + high) / 2) / span * (end - start), 1)


def render_html_page(explanations: Sequence[Attribution], query_names: Sequence[str], top: int, level: float) -> str:
    """Render a complete HTML document. `query_names` has a name, possibly empty, for each of `explanations`."""
    sections = [_build_section(*pair, top, level) for pair in zip(explanations, query_names, strict=True)]
    return _load_template().render(sections=sections, is_page=True, omitted_count=0)


def render_html_fragment(explanations: Sequence[Attribution]) -> str:
    """Render the first `MAX_NOTEBOOK_EXPLANATIONS` of `explanations`, for embedding in another document."""
    displayed = explanations[:MAX_NOTEBOOK_EXPLANATIONS]
    sections = [_build_section(explanation, "", DEFAULT_TOP_ROWS, DEFAULT_COVERAGE_LEVEL) for explanation in displayed]
    return _load_template().render(sections=sections, is_page=False, omitted_count=len(explanations) - len(sections))


def _build_section(explanation: Attribution, query_name: str, top: int, level: float) -> dict[str, Any]:
    """Return the template variables of `explanation`. Without held-out rows there is no interval or label set."""
    model, query, interval, label_set = explanation.model, explanation.query, [], []
    if model.has_held_out_rows and model.target.classes is None:
        interval = [bound for bound in predict_intervals(model, query, level)[1][0].tolist() if math.isfinite(bound)]
        interval = interval if len(interval) == 2 else []
    elif model.has_held_out_rows:
        (label_set,) = predict_label_sets(model, query, explanation.output[None], level)
    return {
        "query_name": query_name,
        "summary": summarize_explanation(explanation, top),
        "level": f"{100 * level:g}%",
        "interval": [*map(get_target_formatter(model), interval)],
        "label_set": [*map(str, label_set)],
        "plot": _build_plot_layout(explanation, top, interval),
    }


@cache
def _load_template() -> jinja2.Template:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("nearkin.inspection", "."),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        finalize=lambda value: escape_control_characters(value) if isinstance(value, str) else value,
    )
    environment.filters["truncate_text"] = truncate_text
    return environment.get_template("page.html")


def to_plain_text(value: object, style: str = "") -> Text:
    """Format `value` as truncated, printable text that rich does not parse as markup."""
    return Text(
        escape_control_characters(truncate_text(value if isinstance(value, str) else format_value(value))), style
    )


def create_text_table(*headings: str) -> Table:
    """Create an empty table with `headings`. The first column is left-aligned, and the others are right-aligned."""
    table = Table(box=box.HORIZONTALS, show_edge=False, pad_edge=False, collapse_padding=True)
    for index, heading in enumerate(headings):
        table.add_column(to_plain_text(heading), justify="right" if index else "left", overflow="fold")
    return table


def render_text(explanation: Attribution) -> str:
    """Render `explanation` as a string without color."""
    console = Console(file=(buffer := io.StringIO()), width=120, color_system=None, force_jupyter=False)
    console.print(*iter_explanation_renderables(explanation, DEFAULT_TOP_ROWS, console.width), sep="\n")
    return "\n".join(line.rstrip() for line in buffer.getvalue().splitlines())


def iter_explanation_renderables(explanation: Attribution, top: int, console_width: int) -> Iterator[RenderableType]:
    """Yield the paragraphs and tables of `explanation`, with its `top` neighbors, for a rich console."""
    summary = summarize_explanation(explanation, top)
    probabilities = escape_control_characters(summary.probabilities and f"  ({summary.probabilities})")
    yield Text.assemble(
        to_plain_text(summary.target_name), ": ", to_plain_text(summary.prediction, "bold green"), probabilities
    )
    if summary.threshold_rule:
        yield Text(escape_control_characters(summary.threshold_rule))
    if summary.far_warning:
        yield Text(escape_control_characters(summary.far_warning), "bold red")
    yield from (Text(summary.method), Text())

    short_columns = [column for column in summary.columns if not column.is_long]
    header = [
        [to_plain_text(""), *map(to_plain_text, summary.row_names)],
        *([to_plain_text(name), *map(to_plain_text, cells)] for name, cells in summary.metadata),
        [to_plain_text(text, "bold") for text in (summary.target_name, *summary.targets)],
    ]
    body = [
        [to_plain_text(column.name), *map(_render_cell, column.cells, column.is_dissimilar, strict=True)]
        for column in short_columns
    ]
    yield from _render_tables(header + body, len(summary.metadata), console_width)
    for column in summary.columns:
        if column.is_long:
            yield from _render_long_column(summary.row_names, column, console_width)

    if summary.remainder:
        yield Text(escape_control_characters(summary.remainder))
    if short_columns or summary.hidden_column_count:
        yield Text(summary.format_legend("*"), "dim")


def _render_long_column(row_names: list[str], column: ColumnComparison, console_width: int) -> Iterator[RenderableType]:
    """Yield each text or vector of `column` on its own line, truncated to `console_width`."""
    yield to_plain_text(column.name, "bold")
    indent = max(map(len, row_names))
    for name, cell in zip(row_names, column.cells, strict=True):
        line = Text(escape_control_characters(f"{name:>{indent}}  {' '.join(cell.split())[: 2 * console_width]}"))
        line.truncate(console_width, overflow="ellipsis")
        yield line
    yield Text()


def _render_cell(text: str, is_dissimilar: bool) -> Text:
    return to_plain_text("*" * is_dissimilar + text, "yellow" if is_dissimilar else "")


def _render_tables(table_rows: list[list[Text]], separator_index: int, console_width: int) -> Iterator[RenderableType]:
    """Split `table_rows` into tables that fit `console_width`, each repeating the names and the query's column.

    A horizontal line follows the body row at `separator_index`.
    """
    widths = [max(text.cell_len for text in column) + 2 for column in zip(*table_rows, strict=True)]
    neighbors_per_table = max((console_width + 2 - sum(widths[:2])) // max(widths[2:]), 1)
    for start in range(2, len(widths), neighbors_per_table):
        header, *body = (row[:2] + row[start : start + neighbors_per_table] for row in table_rows)
        table = create_text_table(*map(str, header))
        for index, row in enumerate(body):
            table.add_row(*row, end_section=index == separator_index)
        yield from (table, Text())
