"""Options that several commands share, and parsers from option text to the library's configuration objects.

`--help` imports this module, so each parser imports the library when it is called.
"""

import re
from collections import Counter
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

if TYPE_CHECKING:
    from nearkin.model_selection.search_space import SearchSpace
    from nearkin.model_selection.split import CrossValidationConfig

EXAMPLE = Path(__file__).with_name("example") / "penguins.csv"

# Scoring time is quadratic in the length of a --k range, so a longer range is rejected as a likely typo.
MAX_K_RANGE_LENGTH = 10_000

DATA_HELP = "Text with separators, xlsx, xls, Parquet, ARFF, libsvm or npy; - is standard input."
JsonOption = Annotated[bool, Option("--json", help="Print the result as JSON.")]
ModelArgument = Annotated[Path, Argument(metavar="MODEL", help="A model saved by `nearkin fit`.")]
QueriesArgument = Annotated[Path | None, Argument(metavar="DATA", help=DATA_HELP)]
RowOption = Annotated[
    str | None, Option(metavar="VALUES", help="One row: 5,red in the model's order, or size=5,colour=red.")
]
OutputOption = Annotated[
    Path | None, Option("--output", "-o", metavar="FILE", help="Write .csv, .tsv, .xlsx, .parquet or .json.")
]
PositiveOption = Annotated[
    str | None, Option(metavar="CLASS", help="Of two classes, the one to find.", show_default="the rarer")
]
ThresholdOption = Annotated[
    float | None, Option(metavar="T", help="Predict the positive class from this probability on.")
]


def _create_inferred_option(metavar: str, help: str, **kwargs: Any) -> Any:
    """Return an option whose default is inferred from the file."""
    return Option(metavar=metavar, help=help, show_default="guessed", **kwargs)


def parse_file_options(
    header: Annotated[
        bool | None, Option("--header/--no-header", help="Whether the first row is names.", show_default="guessed")
    ] = None,
    names: Annotated[str | None, Option(metavar="A,B,C", help="Name the columns of a file with no header.")] = None,
    separator: Annotated[str | None, _create_inferred_option("MARK", "One character, or tab or space.")] = None,
    encoding: Annotated[str | None, _create_inferred_option("NAME", "The text encoding.")] = None,
    sheet: Annotated[
        str | None, _create_inferred_option("NAME", "A workbook's sheet: a name, or a number from 1.")
    ] = None,
    skip: Annotated[int | None, _create_inferred_option("N", "Lines above the table.", min=0)] = None,
    skip_last: Annotated[int | None, _create_inferred_option("N", "Rows below the table.", min=0)] = None,
    decimal: Annotated[str | None, _create_inferred_option("MARK", "The decimal mark: . or ,")] = None,
    date_order: Annotated[
        str | None, _create_inferred_option("ORDER", "How 01/02/03 is read: dmy, mdy or ymd.")
    ] = None,
    missing: Annotated[
        list[str] | None, Option(metavar="TEXT", help="One more mark for a missing value. Repeatable.")
    ] = None,
    exact_labels: Annotated[
        bool, Option("--exact-labels", help="Keep apart labels that differ in case or spacing.")
    ] = False,
) -> Any:
    """Return the `FileOptions` for the option group that controls how a file is read."""
    from nearkin.io.read import FileOptions
    from nearkin.preprocessing.parsing.parser import CellOptions

    date_order = date_order and date_order.lower()
    cell_options = CellOptions(decimal=decimal, date_order=date_order, missing=missing or (), exact_labels=exact_labels)
    return FileOptions(
        header=header,
        names=_split_commas(names.replace("，", ",")) if names else (),
        separator=separator,
        encoding=encoding,
        sheet=sheet,
        skip=skip,
        skip_last=skip_last,
        cells=cell_options,
    )


def parse_column_overrides(
    ignore: Annotated[list[str] | None, Option(metavar="COLUMN", help="Leave a column out. Repeatable.")] = None,
    use: Annotated[
        list[str] | None, Option(metavar="COLUMN", help="Keep a column that would be left out. Repeatable.")
    ] = None,
    categorical: Annotated[
        list[str] | None, Option(metavar="COLUMN", help="Read a column as categories. Repeatable.")
    ] = None,
    text: Annotated[
        list[str] | None, Option(metavar="COLUMN", help="Read a column as free text, by its words. Repeatable.")
    ] = None,
    ordered: Annotated[
        list[str] | None, Option(metavar="COLUMN=A,B,C", help="Categories in their order. Repeatable.")
    ] = None,
    place: Annotated[
        list[str] | None, Option(metavar="LAT,LON", help="Columns of latitude and longitude, in degrees. Repeatable.")
    ] = None,
    id_column: Annotated[
        str | None, Option("--id", metavar="COLUMN", help="The column that names the rows.", show_default="guessed")
    ] = None,
) -> Any:
    """Return the `ColumnOverrides` for the option group that overrides schema inference."""
    from nearkin.preprocessing.schema_inference import ColumnOverrides

    orders = [value.partition("=") for value in ordered or ()]
    if not all(order for _, _, order in orders):
        raise ValueError("--ordered takes a column and its categories, such as size=small,medium,large.")
    if duplicates := [name for name, count in Counter(name for name, _, _ in orders).items() if count > 1]:
        raise ValueError(f"--ordered was given more than once for the column {duplicates[0]!r}.")
    coordinate_pairs = [_split_commas(value) for value in place or ()]
    if any(len(set(pair)) != 2 or len(pair) != 2 for pair in coordinate_pairs):
        raise ValueError("--place takes two columns, such as latitude,longitude.")
    return ColumnOverrides(
        ignore=ignore or (),
        use=use or (),
        categorical=categorical or (),
        text=text or (),
        ordered={name: _split_commas(order) for name, _, order in orders},
        geo_columns=coordinate_pairs,
        id=id_column,
    )


def get_default_model_path(data_path: Path) -> Path:
    """Return the stem of `data_path` with the suffix .nearkin, in the working directory."""
    from nearkin.io.source import STDIN

    return Path(("model" if data_path == STDIN else Path(data_path.name.removesuffix(".gz")).stem) + ".nearkin")


def parse_validation(folds: str | None, holdout: float | None, shuffle: bool, seed: int) -> CrossValidationConfig:
    """Return the cross-validation configuration for --folds, --holdout, --shuffle and --seed."""
    from nearkin.model_selection.split import LEAVE_ONE_OUT, CrossValidationConfig

    if folds is None:
        return CrossValidationConfig(holdout, shuffle, seed)
    if holdout is not None:
        raise ValueError("Give either --folds or --holdout, not both.")
    if not (folds.isdecimal() or folds == LEAVE_ONE_OUT):
        raise ValueError(f"--folds takes an integer, or {LEAVE_ONE_OUT} for leave-one-out, not {folds!r}.")
    return CrossValidationConfig(int(folds) if folds.isdecimal() else folds, shuffle, seed)


def parse_search_space(
    k: str | None, metric: str | None, scale: str | None, weights: str | None, ties: str, plain: bool
) -> SearchSpace:
    """Return the validated search space. `k`, `metric`, `scale` and `weights` are comma-separated lists."""
    from nearkin.model_selection.search_space import SearchSpace

    k_values = None if k is None else [value for item in k.split(",") for value in _parse_k_range(item)]
    metrics, scales, kernels = (
        None if text is None else _split_commas(text.lower()) for text in (metric, scale, weights)
    )
    search_space = SearchSpace(k=k_values, metric=metrics, scale=scales, weightings=kernels, ties=ties, plain=plain)
    search_space.build_candidates(1)  # Raises on an invalid value before any file is read.
    return search_space


def _split_commas(text: str) -> list[str]:
    return [item.strip() for item in text.split(",")]


def _parse_k_range(text: str) -> range:
    match = re.fullmatch(r"(\d+)(?:\.\.(\d+))?", text.strip())
    if match is None:
        raise ValueError(f"--k takes a number, a range such as 3..9, or a list such as 1,5,15, not {text!r}.")
    first, last = int(match[1]), int(match[2] or match[1])
    if not 0 <= last - first < MAX_K_RANGE_LENGTH:
        raise ValueError(f"--k {text} must be an ascending range of at most {MAX_K_RANGE_LENGTH:,} values.")
    return range(first, last + 1)
