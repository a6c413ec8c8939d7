"""`nearkin audit`: report outliers, duplicates, label errors and leakage in a model or a table."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np
from rich.console import RenderableType
from rich.text import Text

from nearkin._logging import Progress, escape_control_characters, format_count
from nearkin.audit.audit import ModelAudit, TableAudit, audit_model, audit_table
from nearkin.audit.near_duplicates import add_name_columns, find_duplicates
from nearkin.audit.outliers import OutlierScorer
from nearkin.cli.input import build_row_metadata, read_table_ids
from nearkin.cli.output import (
    ID_COLUMNS,
    check_table_output,
    format_row_references,
    get_label_columns,
    open_model,
    write_output,
)
from nearkin.cli.terminal import print_renderables, print_schema, print_stderr
from nearkin.inspection.explanation_view import create_text_table, to_plain_text
from nearkin.io.excel import SheetHints
from nearkin.io.read import FileOptions, read_file_table
from nearkin.model.metadata import RowMetadata
from nearkin.model.serialization.read import is_model_file
from nearkin.preprocessing.schema_inference import ColumnOverrides, fit_dataset


def run_audit(
    source_path: Path, top: int, output_path: Path | None, overrides: ColumnOverrides, file_options: FileOptions
) -> None:
    """Audit the model or table at `source_path`, and print at most `top` rows per finding."""
    if not is_model_file(source_path):
        _audit_table_file(source_path, top, output_path, overrides, file_options)
    elif any(vars(overrides).values()):
        raise ValueError("A model has its own columns. To use column options, give the table instead of the model.")
    else:
        _audit_model_file(source_path, top, output_path)


def _audit_model_file(path: Path, top: int, output_path: Path | None) -> None:
    model = open_model(path, output_path)
    with Progress("Auditing") as progress:
        result = audit_model(model, np.arange(len(model.dataset)), progress.update)
    print_renderables(_render_findings(model.row_metadata, result, top))
    if output_path is not None:
        frame = format_row_references(result.to_frame(), model.row_metadata, "row", "conflicts_with")
        label_columns = ["target", "predicted", *ID_COLUMNS, *get_label_columns(model.dataset)]
        write_output(
            [frame], output_path, "row", label_columns, SheetHints(shared_format_columns={"target", "predicted"})
        )


def _audit_table_file(
    path: Path, top: int, output_path: Path | None, overrides: ColumnOverrides, file_options: FileOptions
) -> None:
    check_table_output(output_path, path)
    table = read_file_table(path, file_options)
    read_dataset = partial(fit_dataset, table.parser, has_names=table.has_names)
    dataset = read_dataset(overrides)
    matching_dataset = add_name_columns(dataset, read_dataset)
    print_schema(matching_dataset, print_stderr)
    metadata = build_row_metadata(table, read_table_ids(table, overrides, dataset))
    result = audit_table(metadata, OutlierScorer(dataset), matching_dataset, find_duplicates(matching_dataset))
    print_renderables(_render_findings(metadata, result, top))
    if output_path is not None:
        frame = format_row_references(result.to_frame(), metadata, "row", "copy_of", "near_duplicate_of")
        label_columns = [*ID_COLUMNS, *get_label_columns(matching_dataset)]
        write_output([frame], output_path, "row", label_columns)


def _render_findings(metadata: RowMetadata, result: ModelAudit | TableAudit, top: int) -> Iterator[RenderableType]:
    rows_text, file_name = format_count(len(metadata.numbers), "row"), metadata.file_name
    yield Text(
        escape_control_characters(f"Checked {rows_text}{file_name and ' of '}{file_name}, each against the others.")
    )
    for finding in result.build_findings(top):
        yield Text("\n" + escape_control_characters(finding.text), "bold" if finding.rows else "")
        if finding.rows:
            table = create_text_table(*finding.headings)
            for row in finding.rows:
                table.add_row(*map(to_plain_text, row))
            yield table
