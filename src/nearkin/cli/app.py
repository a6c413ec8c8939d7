"""Command declarations and the entry point.

Each command imports its implementation when it runs, so that `--help` does not import NumPy. Typer derives command
names, option names and help texts from the names, parameters and docstrings of the command functions.
"""

import functools
import gc
import inspect
import logging
import sys
from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any, NoReturn

import typer
from typer import Argument, Option
from typer.core import TyperCommand

from nearkin import __version__
from nearkin._logging import ColumnErrors, Message
from nearkin.cli.options import (
    DATA_HELP,
    EXAMPLE,
    JsonOption,
    ModelArgument,
    OutputOption,
    PositiveOption,
    QueriesArgument,
    RowOption,
    ThresholdOption,
    get_default_model_path,
    parse_column_overrides,
    parse_file_options,
    parse_search_space,
    parse_validation,
)
from nearkin.cli.terminal import format_flag, print_stderr

app = typer.Typer(add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None)


class _StrictCommand(TyperCommand):
    """A command that rejects a repeated single-valued option. By default Typer keeps the last value."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        _, _, occurrences = self.make_parser(ctx).parse_args(args=[*args])  # The parser consumes its list.
        for option, occurrence_count in Counter(occurrences).items():
            if occurrence_count > 1 and not option.multiple:
                flags = "/".join([*option.opts, *option.secondary_opts])
                ctx.fail(f"{flags} was given {occurrence_count} times, but is allowed only once.")
        return super().parse_args(ctx, args)


def _register_command(**group_parsers: Callable[..., Any]) -> Callable[[Callable[..., None]], Any]:
    """Return a decorator that registers a command with shared option groups.

    The parameters of each function in `group_parsers` become options of the command. The function's result is passed
    as the command's argument of the same name as the keyword.
    """

    def register(command: Callable[..., None]) -> Any:
        groups = {name: inspect.signature(parser).parameters for name, parser in group_parsers.items()}
        parameters = [value for name, value in inspect.signature(command).parameters.items() if name not in groups]
        parameters += [parameter for group in groups.values() for parameter in group.values()]

        @functools.wraps(command)
        def run_command(**kwargs: Any) -> None:
            parsed = {name: group_parsers[name](**{key: kwargs.pop(key) for key in groups[name]}) for name in groups}
            command(**kwargs, **parsed)

        run_command.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        run_command.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
        return app.command(cls=_StrictCommand)(run_command)

    return register


@app.callback(invoke_without_command=True)
def _handle_global_options(
    context: typer.Context, version: Annotated[bool, Option("--version", help="Show the version.")] = False
) -> None:
    """k-nearest-neighbour classification and regression that tunes itself. Try: nearkin fit --example"""
    if version:
        print(f"nearkin {__version__}")
        raise typer.Exit
    if context.invoked_subcommand is None:
        print(context.get_help())


@_register_command(overrides=parse_column_overrides, file_options=parse_file_options)
def fit(
    overrides: Any,
    file_options: Any,
    data: Annotated[Path | None, Argument(metavar="DATA", help=DATA_HELP)] = None,
    example: Annotated[bool, Option("--example", help="Fit the bundled Palmer penguins table.")] = False,
    target: Annotated[
        str | None,
        Option(metavar="COLUMN", help="The column to predict: a name, or a number from 1.", show_default="the last"),
    ] = None,
    task: Annotated[
        str | None,
        Option("--task", metavar="TASK", help="classification or regression.", show_default="from the target"),
    ] = None,
    output: Annotated[
        Path | None,
        Option("--output", "-o", metavar="MODEL", help="Where to save.", show_default="DATA's name, .nearkin"),
    ] = None,
    plain: Annotated[bool, Option("--plain", help="Textbook k-NN: one metric, no learned weights, no blend.")] = False,
    k: Annotated[str | None, Option("--k", metavar="K", help="Neighbours: 5, 3..9 or 1,5,15.")] = None,
    metric: Annotated[str | None, Option(metavar="M", help="euclidean, manhattan, cosine, or a list: a,b.")] = None,
    scale: Annotated[
        str | None, Option(metavar="S", help="standard, minmax, robust, quantile, none, or a list.")
    ] = None,
    weights: Annotated[
        str | None, Option(metavar="W", help="uniform, distance, gaussian, linear and more, or a list.")
    ] = None,
    ties: Annotated[str, Option(metavar="RULE", help="fair, or first as in scikit-learn.")] = "fair",
    folds: Annotated[str | None, Option(metavar="N", help="Folds, or loo to leave one out.", show_default="5")] = None,
    holdout: Annotated[float | None, Option(metavar="FRACTION", help="Validate on this share of the rows.")] = None,
    shuffle: Annotated[
        bool, Option(help="Without it, folds are runs of rows and the hold-out is the first rows.")
    ] = True,
    seed: Annotated[int, Option(metavar="N", min=0, max=2**32 - 1, help="The seed of the shuffle.")] = 0,
    group: Annotated[str | None, Option(metavar="COLUMN", help="Keep rows with the same value in one fold.")] = None,
    time: Annotated[
        str | None, Option(metavar="COLUMN", help="Validate on later rows, by this date or number.")
    ] = None,
    scoring: Annotated[
        str | None,
        Option(metavar="SCORE", help="accuracy, balanced-accuracy, f1, auc, average-precision, log-loss, rmse or mae."),
    ] = None,
    positive: PositiveOption = None,
    threshold: ThresholdOption = None,
    class_weight: Annotated[str | None, Option(metavar="balanced", help="Make rare classes count more.")] = None,
    sample_weight: Annotated[str | None, Option(metavar="COLUMN", help="How much each row counts.")] = None,
    time_limit: Annotated[
        float | None, Option(metavar="SECONDS", help="Cut the tuning short after about so long.")
    ] = None,
    report: Annotated[Path | None, Option(metavar="FILE.html", help="Write a page about the model too.")] = None,
    verbose: Annotated[bool, Option("--verbose", help="List the votes that the default model blends.")] = False,
    as_json: JsonOption = False,
) -> None:
    """Learn and choose by validation, and save a model."""
    from nearkin.cli.commands.compile import compile_all_on_first_miss
    from nearkin.cli.commands.fit import run_fit
    from nearkin.cli.input import SamplingColumns, read_training_data
    from nearkin.cli.output import check_report_suffix
    from nearkin.io.read import read_file_table
    from nearkin.metrics.thresholds import set_decision_threshold
    from nearkin.model.output_guard import FileKind, check_outputs
    from nearkin.model_selection.grid_search import TuningConfig

    compile_all_on_first_miss()
    if (data is None) != example:
        raise ValueError("Give either a DATA file or --example.")
    data_path = data or EXAMPLE
    search_space = parse_search_space(k, metric, scale, weights, ties, plain)
    validation = parse_validation(folds, holdout, shuffle, seed)
    output = output or get_default_model_path(data_path)
    outputs = [(output, FileKind.MODEL)]
    if report is not None:
        check_report_suffix(report)
        outputs.append((report, FileKind.PAGE))
    check_outputs(outputs, [data_path])
    sampling = SamplingColumns(group, time, sample_weight)
    table = sampling.attach_weights(read_file_table(data_path, file_options))
    training = read_training_data(
        table, target, task and task.lower(), sampling.exclude_from_features(overrides, table)
    )
    validation = sampling.configure_validation(training, validation)
    sampling.validate_weights(training)
    training = replace(training, target=set_decision_threshold(training.target, positive, threshold))
    config = TuningConfig(
        search_space=search_space,
        validation=validation,
        scoring=scoring,
        class_weight=class_weight,
        time_limit=time_limit,
    )
    run_fit(training, config, output, report, as_json, verbose)


@_register_command(file_options=parse_file_options)
def predict(
    file_options: Any,
    model: ModelArgument,
    data: QueriesArgument = None,
    row: RowOption = None,
    output: OutputOption = None,
    proba: Annotated[bool, Option("--proba", "--probabilities", help="Add each class's probability.")] = False,
    level: Annotated[
        float | None,
        Option(
            "--level", "--interval", metavar="SHARE", help="Add an interval or label set that is right so often: 0.9."
        ),
    ] = None,
    positive: PositiveOption = None,
    threshold: ThresholdOption = None,
    scheduler: Annotated[
        str | None,
        Option(metavar="ADDRESS", help="Predict on a Dask cluster. DATA is then a pattern, and -o a folder."),
    ] = None,
) -> None:
    """Predict the rows of a file, or one row."""
    from nearkin.cli.commands.predict import run_predict, run_predict_on_cluster
    from nearkin.cli.output import ThresholdOverride
    from nearkin.model.cross_validation import PredictionOptions

    prediction_options, override = PredictionOptions(proba, level), ThresholdOverride(positive, threshold)
    if scheduler is None:
        run_predict(model, data, row, output, prediction_options, file_options, override)
    else:
        pattern = None if row else data
        run_predict_on_cluster(model, pattern, output, scheduler, prediction_options, file_options, override)


@_register_command(file_options=parse_file_options)
def explain(
    file_options: Any,
    model: ModelArgument,
    data: QueriesArgument = None,
    row: RowOption = None,
    top: Annotated[int, Option(metavar="N", min=1, help="Training rows to show for each query.")] = 5,
    output: Annotated[
        Path | None,
        Option("--output", "-o", metavar="FILE", help="Write a page to send (.html), or .csv, .xlsx and so on."),
    ] = None,
    level: Annotated[
        float | None,
        Option(metavar="SHARE", help="How often the page's interval or label set is right.", show_default="0.9"),
    ] = None,
    positive: PositiveOption = None,
    threshold: ThresholdOption = None,
    as_json: JsonOption = False,
) -> None:
    """Show the training rows behind each prediction."""
    from nearkin.cli.commands.explain import run_explain
    from nearkin.cli.output import ThresholdOverride

    run_explain(model, data, row, top, output, as_json, level, file_options, ThresholdOverride(positive, threshold))


@_register_command(overrides=parse_column_overrides, file_options=parse_file_options)
def audit(
    overrides: Any,
    file_options: Any,
    source: Annotated[Path, Argument(metavar="MODEL|DATA", help=f"A saved model, or a table. {DATA_HELP}")],
    top: Annotated[int, Option(metavar="N", min=1, help="Rows to show of each kind.")] = 10,
    output: OutputOption = None,
) -> None:
    """Find odd rows, duplicates, wrong targets and leaks."""
    from nearkin.cli.commands.audit import run_audit

    run_audit(source, top, output, overrides, file_options)


@_register_command()
def report(
    model: ModelArgument,
    output: Annotated[
        Path | None,
        Option("--output", "-o", metavar="FILE.html", help="Where to save.", show_default="MODEL's name, .html"),
    ] = None,
    x: Annotated[str | None, Option("--x", metavar="COLUMN", help="The column across the plots of rows.")] = None,
    y: Annotated[str | None, Option("--y", metavar="COLUMN", help="The column up those plots.")] = None,
    row: RowOption = None,
) -> None:
    """Write a page of plots and findings that works offline."""
    from nearkin.cli.output import check_report_suffix, open_model, save_report
    from nearkin.io.queries import iter_queries
    from nearkin.io.read import FileOptions

    if (x is None) != (y is None):
        raise ValueError("Give both --x and --y, or neither.")
    output = output or Path(model.stem + ".html")
    check_report_suffix(output)
    loaded_model, query = open_model(model, output, is_html_output=True), None
    if row is not None:
        ((_, query),) = iter_queries(
            loaded_model.dataset, loaded_model.target.column_index, None, row, FileOptions(), row_source="--row"
        )
    save_report(loaded_model, output, None if x is None or y is None else [x, y], query)


@_register_command(file_options=parse_file_options)
def evaluate(
    file_options: Any,
    model: ModelArgument,
    data: Annotated[Path, Argument(metavar="DATA", help=DATA_HELP)],
    as_json: JsonOption = False,
) -> None:
    """Score a model on rows whose targets are known."""
    from nearkin.cli.commands.evaluate import run_evaluate

    run_evaluate(model, data, as_json, file_options)


@_register_command(overrides=parse_column_overrides, file_options=parse_file_options)
def neighbors(
    overrides: Any,
    file_options: Any,
    source: Annotated[Path, Argument(metavar="MODEL|DATA", help=f"A saved model, or a table. {DATA_HELP}")],
    queries: Annotated[Path | None, Argument(metavar="QUERIES", help="Without it or --row, each row is one.")] = None,
    row: RowOption = None,
    k: Annotated[
        int | None, Option("--k", metavar="K", min=1, help="Neighbours of each query.", show_default="10")
    ] = None,
    radius: Annotated[float | None, Option(metavar="R", help="All rows within this distance instead.")] = None,
    recall: Annotated[
        float | None,
        Option(metavar="SHARE", help="Find about this share of the nearest, such as 0.95, faster.", show_default="all"),
    ] = None,
    metric: Annotated[
        str | None, Option(metavar="M", help="manhattan, cosine, haversine and more.", show_default="euclidean")
    ] = None,
    p: Annotated[float | None, Option("--p", metavar="P", help="The exponent of minkowski.")] = None,
    scale: Annotated[
        str | None,
        Option(metavar="S", help="none, standard, minmax, robust or quantile.", show_default="usually standard"),
    ] = None,
    show: Annotated[
        list[str] | None, Option(metavar="COLUMN", help="Add the neighbour's cell in this column. Repeatable.")
    ] = None,
    cells: Annotated[
        bool | None,
        Option("--cells/--no-cells", help="Add all the neighbour's cells.", show_default="a few, in a terminal"),
    ] = None,
    output: OutputOption = None,
) -> None:
    """List the nearest rows in a table or a model."""
    from nearkin.cli.commands.neighbors import ColumnSelection, SearchOptions, run_neighbors
    from nearkin.search.metrics import LatitudeRangeError

    metric, scale = metric and metric.lower(), scale and scale.lower()
    search = SearchOptions(k=k or 0, radius=radius, recall=recall, metric=metric, p=p, scale=scale)
    try:
        run_neighbors(source, queries, row, search, ColumnSelection(cells, show or ()), output, overrides, file_options)
    except LatitudeRangeError as error:
        raise ValueError(f"{error}, or name their columns in --place") from None


@_register_command(overrides=parse_column_overrides, file_options=parse_file_options)
def impute(
    overrides: Any,
    file_options: Any,
    data: Annotated[Path, Argument(metavar="DATA", help=DATA_HELP)],
    output: OutputOption = None,
) -> None:
    """Fill a table's missing cells from similar rows."""
    from nearkin.cli.commands.impute import run_impute

    run_impute(data, output, overrides, file_options)


@app.command("compile", cls=_StrictCommand)
def compile_kernels() -> None:
    """Compile the usual kernels ahead, as for a container image."""
    from nearkin.cli.commands.compile import run_compile

    run_compile()


class _DeduplicatingHandler(logging.Handler):
    """A handler that prints each distinct message once, even if every chunk of a file logs it."""

    def __init__(self) -> None:
        super().__init__()
        self.printed_messages: set[str] = set()

    def emit(self, record: logging.LogRecord) -> None:
        if (message := Message(record).render(format_flag)) not in self.printed_messages:
            self.printed_messages.add(message)
            print_stderr(message)


def launch() -> NoReturn:
    """Run `main` in a dedicated process, with fewer garbage collections, which would slow a short run's imports."""
    gc.set_threshold(200_000)
    try:
        main()
    finally:
        gc.freeze()


def main() -> NoReturn:
    """Run the command in `sys.argv`, and report a user error as one line with a non-zero exit code."""
    logger, handler = logging.getLogger("nearkin"), _DeduplicatingHandler()
    logger.addHandler(handler)
    try:
        sys.exit(app(prog_name="nearkin", standalone_mode=False) or 0)
    except typer.TyperException as error:
        _exit_with_errors(f"{error.format_message()} (see --help)", exit_code=2)
    except OSError as error:
        _exit_with_errors(f"{error.filename}: {error.strerror}." if error.filename else str(error))
    except ColumnErrors as error:
        _exit_with_errors(*error.format_lines())
    except (ValueError, ImportError) as error:
        _exit_with_errors(Message(error))
    except MemoryError:
        _exit_with_errors("Out of memory. Use fewer rows or columns.")
    finally:
        logger.removeHandler(handler)


def _exit_with_errors(*messages: str, exit_code: int = 1) -> NoReturn:
    for message in messages:
        print_stderr(f"Error: {Message(message).render(format_flag)}")
    sys.exit(exit_code)
