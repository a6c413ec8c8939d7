"""`nearkin explain`: output the training rows that contribute to each prediction as text, HTML, a table or JSON."""

import json
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

import polars as pl

from nearkin._atomic_file import open_atomic
from nearkin._logging import format_count
from nearkin.cli.input import build_row_metadata, read_query_ids
from nearkin.cli.output import (
    ThresholdOverride,
    format_row_references,
    get_label_columns,
    open_model,
    write_output,
)
from nearkin.cli.terminal import get_output_width, print_data, print_renderables, print_stderr, print_stdout
from nearkin.inspection.column_profile import build_id_series, build_result_frame
from nearkin.inspection.explanation import Explanation, build_neighbor_frame, explain_queries
from nearkin.inspection.explanation_view import (
    DEFAULT_COVERAGE_LEVEL,
    MAX_PAGE_EXPLANATIONS,
    iter_explanation_renderables,
    render_html_page,
)
from nearkin.io.excel import SheetHints
from nearkin.io.queries import iter_queries
from nearkin.io.read import FileOptions
from nearkin.model.conformal import check_level
from nearkin.model.ensemble import Model
from nearkin.model.metadata import RowMetadata
from nearkin.model.output_guard import is_html

# Larger batches amortize the cost of each search, but hold more explanations in memory.
QUERIES_PER_BATCH = 2048


class ExplanationBatch(NamedTuple):
    query_metadata: RowMetadata  # Its `line_unit` is empty for --row.
    explanations: list[Explanation]


def run_explain(
    model_path: Path,
    data_path: Path | None,
    row: str | None,
    top: int,
    output_path: Path | None,
    as_json: bool,
    level: float | None,
    file_options: FileOptions,
    threshold_override: ThresholdOverride,
) -> None:
    """Explain the queries in `data_path` or `row`, with at most `top` training rows per query."""
    if as_json and output_path is not None:
        raise ValueError("Give either --json or -o, not both.")
    if level is not None and not is_html(output_path):
        raise ValueError("--level sets the interval or label set in HTML output, so it requires -o FILE.html.")
    level = DEFAULT_COVERAGE_LEVEL if level is None else check_level(level)
    model = threshold_override.apply_to(open_model(model_path, output_path, data_path, is_html(output_path)))
    batches = _iter_batches(model, data_path, row, file_options)
    if output_path is not None and is_html(output_path):
        _write_html(batches, output_path, top, level)
    elif output_path is not None:
        label_columns = ["query id", "prediction", "id", "target", "like", "unlike", *get_label_columns(model.dataset)]
        hints = SheetHints(shared_format_columns={"prediction", "target"})
        write_output(_iter_frames(batches, top), output_path, "neighbour", label_columns, hints)
    elif as_json:
        _print_json((explanation for batch in batches for explanation in batch.explanations), top)
    else:
        for metadata, explanations in batches:
            for query_index, explanation in enumerate(explanations):
                if metadata.line_unit:
                    print_stdout(f"For {metadata.format_label(query_index)}")
                print_renderables(
                    [
                        *iter_explanation_renderables(explanation, top, get_output_width()),
                        *[""] * bool(metadata.line_unit),
                    ]
                )


def _iter_batches(
    model: Model, data_path: Path | None, row: str | None, file_options: FileOptions
) -> Iterator[ExplanationBatch]:
    id_name = None if model.row_metadata.ids is None else model.row_metadata.ids.name
    for table, queries in iter_queries(
        model.dataset, model.target.column_index, data_path, row, file_options, row_source="--row"
    ):
        metadata = build_row_metadata(table, read_query_ids(table, model.dataset, id_name))
        for start in range(0, len(queries), QUERIES_PER_BATCH):
            query_indices = metadata.numbers[start : start + QUERIES_PER_BATCH]
            yield ExplanationBatch(
                metadata.select_rows(query_indices), explain_queries(model, queries.take(query_indices))
            )


def _write_html(batches: Iterable[ExplanationBatch], path: Path, top: int, level: float) -> None:
    explanations, query_labels = list[Explanation](), list[str]()
    for metadata, batch_explanations in batches:
        explanations += batch_explanations
        if len(explanations) > MAX_PAGE_EXPLANATIONS:
            raise ValueError(
                f"HTML output holds at most {MAX_PAGE_EXPLANATIONS} queries. Give fewer, or write .xlsx or .csv."
            )
        query_labels += [
            metadata.line_unit and metadata.format_label(index) for index in range(len(batch_explanations))
        ]
    html = render_html_page(explanations, query_labels, top, level)
    with open_atomic(path) as file:
        file.write(html.encode(errors="backslashreplace"))
    print_stderr(f"Wrote {format_count(len(explanations), 'explanation')}, with some training rows, to {path}")


def _iter_frames(batches: Iterable[ExplanationBatch], top: int) -> Iterator[pl.DataFrame]:
    """Yield a frame per batch, with a row for each of the `top` training rows of each query."""
    query_offset = 0
    for metadata, explanations in batches:
        frame = format_row_references(
            build_neighbor_frame(explanations, top), explanations[0].model.row_metadata, "row"
        )
        query_indices = frame["query"].to_numpy()
        query_columns = {
            "query": query_offset + query_indices + 1,
            **({"query id": build_id_series(metadata.ids, query_indices)} if metadata.ids else {}),
            "prediction": pl.Series([explanation.prediction for explanation in explanations]).gather(query_indices),
            "far": pl.Series([explanation.far for explanation in explanations]).gather(query_indices),
        }
        frame = frame.drop("query").with_columns(pl.col("like", "unlike").list.join(", "))
        yield build_result_frame(query_columns, frame.get_columns())
        query_offset += len(explanations)


def _print_json(explanations: Iterable[Explanation], top: int) -> None:
    """Print `explanations` as a JSON array with one object per line."""
    for index, explanation in enumerate(explanations):
        top_rows = format_row_references(explanation.frame(top), explanation.model.row_metadata, "row")
        remaining_weights = explanation.weights[len(top_rows) :]
        record = {
            "prediction": explanation.prediction,
            "probabilities": explanation.probabilities,
            "far": explanation.far,
            "remoteness": explanation.remoteness,
            "outside": explanation.outside,
            "rows": top_rows.to_dicts(),
            "rest": {"rows": len(remaining_weights), "weight": float(remaining_weights.sum())},
        }
        print_data((",\n" if index else "[\n") + json.dumps(record, default=str))
    print_data("\n]\n")
