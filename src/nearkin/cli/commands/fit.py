"""`nearkin fit`: train and save a model, and print its schema, expected error and validation curve over k."""

import json
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from nearkin._logging import Progress, format_count, format_list, log_warning, truncate_text
from nearkin.audit.label_errors import find_leaking_columns, warn_leaks
from nearkin.cli.input import TrainingData, build_row_metadata
from nearkin.cli.output import make_score_formatter, print_thresholds, save_report, serialize_thresholds
from nearkin.cli.terminal import print_schema, print_stderr, print_stdout
from nearkin.inspection.column_profile import get_top_column_names
from nearkin.inspection.novelty import build_novelty_reference
from nearkin.inspection.validation_summary import (
    build_held_out_ranking,
    estimate_ranking_scores,
    summarize_forward_validation,
)
from nearkin.metrics.evaluation import estimate_to_json, format_estimate, format_score_value, positive_class_to_json
from nearkin.metrics.scorers import Scorer, get_scorers
from nearkin.model.cross_validation import get_importances
from nearkin.model.ensemble import Model
from nearkin.model.importance import get_loss_title
from nearkin.model.member import CandidateConfig
from nearkin.model.serialization.write import write_model
from nearkin.model_selection.ensemble_selection import EnsembleGain, find_baseline_candidates
from nearkin.model_selection.grid_search import CVResults, TuningConfig
from nearkin.model_selection.split import CrossValidationConfig
from nearkin.model_selection.train import train_model
from nearkin.preprocessing.target import uses_ranking_metric

# A gain over the baseline of at most this many standard errors is reported as possibly due to chance.
SIGNIFICANT_GAIN_Z_SCORE = 2

# A table with excess duplicate rows gets a second error estimate. These are its assumptions, by JSON key.
_DUPLICATE_ASSUMPTIONS = {
    "error_if_copies": "If the equal rows are copies, and new rows will not repeat them",
    "error_if_recurring": "If the equal rows are no copies, and new rows will repeat them too",
}


def run_fit(
    training: TrainingData,
    config: TuningConfig,
    model_path: Path,
    report_path: Path | None,
    as_json: bool,
    verbose: bool,
) -> None:
    """Train a model on `training`, save it to `model_path`, and print a summary."""
    _print_training_data(training, print_stderr if as_json else print_stdout)
    metadata = build_row_metadata(training.table, training.ids).select_rows(training.row_indices)
    with Progress("Fitting") as progress:
        config = replace(config, progress=progress.update)
        model, cv_results, validation, alternative = train_model(
            training.dataset, training.target, config, metadata, full_assessment=True
        )
    write_model(model, model_path, build_novelty_reference(model))
    assert cv_results is not None
    leaks = find_leaking_columns(model) or []
    alternative_key = "error_if_copies" if validation.duplicate_ids is None else "error_if_recurring"
    if as_json:
        summary = _serialize_summary(training, model, cv_results) | dict.fromkeys(_DUPLICATE_ASSUMPTIONS)
        summary[alternative_key] = alternative and estimate_to_json(alternative.error)
        summary |= {"forward": _serialize_temporal_ensemble(model), "leaks": leaks, "model": str(model_path)}
        print(json.dumps(summary, indent=2))
    else:
        print_stdout()
        _print_expected_scores(model, cv_results)
        if alternative is not None:
            scorer = get_scorers(training.target)[0]
            expected = format_estimate(scorer, alternative.error, _make_formatter(model))
            print_stdout(f"{_DUPLICATE_ASSUMPTIONS[alternative_key]}, expect {scorer.title}: {expected}")
        _print_temporal_error(model)
        _print_importances(model)
        print_thresholds(build_held_out_ranking(model))
        if config.search_space.plain:
            _print_best_candidate(model, validation, cv_results)
        else:
            _print_baseline_comparison(model, validation, cv_results)
            if verbose:
                _print_ensembles(model, validation, cv_results)
        print_stdout(f"Saved the model, which holds the training rows, to {model_path}")
    warn_leaks(model, leaks)
    if report_path is not None:
        save_report(model, report_path)


def _make_formatter(model: Model) -> Callable[[float], str]:
    """Return a score formatter with the precision that the expected error of `model` requires."""
    return make_score_formatter(model.target, 0 if model.calibration_set is None else model.calibration_set.error.value)


def _print_training_data(training: TrainingData, print_line: Callable[[str], None]) -> None:
    """Print the inferred file format, schema and task, each with the option that overrides it."""
    table, target = training.table, training.target
    shape = f"{format_count(len(table), 'row')} of {format_count(len(table.names), 'column')}"
    header = "with a header (--no-header if it has none)" if table.has_header else "no header (--header if it has one)"
    print_line(f"Read:       {shape} from {Path(table.raw_table.source).name}")
    print_line(f"Format:     {table.raw_table.format}{f', {header}' if table.raw_table.names is None else ''}")
    print_schema(training.dataset, print_line)
    if training.ids is not None:
        id_name = truncate_text(training.ids.name)
        print_line(f"Row names:  {id_name}, saved with the model (--id picks another, --ignore drops it)")
    print_line(f"Target:     {target.name} (--target picks another)")
    task, value_kind, other_task = "regression", "amounts", "classification"
    if target.classes is not None:
        task, value_kind, other_task = f"classification into {format_list(target.classes)}", "classes", "regression"
    hint = (
        f"assumed the whole numbers are {value_kind}; --task {other_task}" if training.is_task_ambiguous else "--task"
    )
    print_line(f"Task:       {task} ({hint} changes it)")
    if lines := training.lines_without_target:
        log_warning(
            f"set aside {format_count(len(lines), 'row')} with no target, "
            f"at {table.raw_table.line_unit} {format_list(lines)}."
        )


def _print_expected_scores(model: Model, cv_results: CVResults) -> None:
    if (calibration_set := model.calibration_set) is None:
        print_stdout("There are too few rows to measure the error apart from the choice.")
        return
    error = calibration_set.error
    estimates = {get_scorers(model.target)[0]: error, cv_results.scorer: calibration_set.tuning_score or error}
    pairs = [*estimate_ranking_scores(model).items(), *estimates.items()]
    texts = {scorer.full_title: format_estimate(scorer, estimate, _make_formatter(model)) for scorer, estimate in pairs}
    for title, text in texts.items():
        print_stdout(f"Expected {title}: {text}")
    print_stdout(
        f"Measured on {format_count(len(calibration_set.rows), 'row')}, each predicted by a model tuned without it; "
        "+/- is one standard error."
    )


def _print_temporal_error(model: Model) -> None:
    if (temporal := summarize_forward_validation(model)) is None:
        return
    scorer, column_name = get_scorers(model.target)[0], truncate_text(temporal.column_name)
    print_stdout(f"That holds for rows with {column_name} up to {temporal.last_date}, where the training rows end.")
    expected = format_estimate(scorer, temporal.calibration_set.error, _make_formatter(model))
    print_stdout(f"Expected {scorer.title} after {temporal.last_date}: {expected}")
    rows_text = format_count(len(temporal.calibration_set.rows), "row")
    print_stdout(f"Measured on the latest {rows_text}, predicted up to {temporal.horizon_text} ahead.")


def _print_importances(model: Model) -> None:
    """Print the columns with significant permutation importance, or else the highest importance."""
    if (importances := get_importances(model)) is None or len(model.dataset.schema) == 1:
        return
    means, loss_name = importances.to_named_dict(model.dataset.names), get_loss_title(model.target)
    formatter, top_index = _make_formatter(model), importances.ranked_columns[0]
    top_mean, standard_error = importances.loss_increases[top_index], importances.standard_errors[top_index]
    if entries := [f"{truncate_text(name)} +{formatter(means[name])}" for name in get_top_column_names(model)]:
        print_stdout(f"Columns that count most, by the rise in {loss_name} when shuffled: {', '.join(entries)}")
    elif top_mean > standard_error:
        print_stdout(
            f"Of all columns, shuffling {truncate_text(model.dataset.names[top_index])} raises the {loss_name} most, "
            f"by {formatter(top_mean)} +/- {formatter(standard_error)}, which may be chance."
        )
    else:
        print_stdout(f"Shuffling any one column does not clearly raise the {loss_name}.")


def _print_best_candidate(model: Model, validation: CrossValidationConfig, cv_results: CVResults) -> None:
    print_stdout()
    print_stdout(
        f"Chose {cv_results.best_candidate.description}, "
        f"out of {format_count(len(cv_results.candidates), 'candidate')}."
    )
    _print_validation_curve(model, validation, cv_results, cv_results.best_candidate, "chosen")


def _print_baseline_comparison(model: Model, validation: CrossValidationConfig, cv_results: CVResults) -> None:
    """Print the validation curve of the best plain k-NN candidate, and the ensemble's gain over plain k-NN."""
    baseline_indices, scorer = find_baseline_candidates(cv_results.candidates), cv_results.scorer
    candidates = [cv_results.candidates[index] for index in baseline_indices]
    best_candidate = replace(
        cv_results, candidates=candidates, fold_losses=cv_results.fold_losses[baseline_indices]
    ).best_candidate
    print_stdout()
    print_stdout(f"The best textbook k-NN has {best_candidate.description}.")
    _print_validation_curve(model, validation, cv_results, best_candidate, "best")
    print_stdout()
    if cv_results.selection_data is not None:
        gain, formatter = cv_results.selection_data.compute_gain(scorer), _make_formatter(model)
        baseline_text, ensemble_text = (
            format_score_value(scorer, value, formatter) for value in (gain.baseline_score, gain.ensemble_score)
        )
        print_stdout(
            f"With k and the blend chosen on other rows, the {scorer.full_title} is: "
            f"textbook k-NN {baseline_text}, default model {ensemble_text}."
        )
        print_stdout(_format_gain(scorer, gain, formatter))
    print_stdout("The default model blends k-NN votes. --verbose lists them, and --plain fits textbook k-NN instead.")


def _format_gain(scorer: Scorer, gain: EnsembleGain, formatter: Callable[[float], str]) -> str:
    gain_text, margin_text = (
        format_score_value(scorer, value, formatter) for value in (abs(gain.value), gain.standard_error)
    )
    if gain_text == "undefined":
        return "These rows cannot tell which is better."
    if gain.value == 0:
        return "The default model gains nothing here."
    amount = (
        f"{gain_text[:-1]} +/- {margin_text.removesuffix('%')} percentage points"
        if "%" in gain_text
        else f"{gain_text} +/- {margin_text}"
    )
    caveat = "" if abs(gain.value) > SIGNIFICANT_GAIN_Z_SCORE * gain.standard_error > 0 else ", which may be chance"
    return f"The default model {'gains' if gain.value > 0 else 'loses'} {amount}{caveat}."


def _print_ensembles(model: Model, validation: CrossValidationConfig, cv_results: CVResults) -> None:
    """Print the members of the default ensemble and, if there is one, of the temporal ensemble."""
    print_stdout()
    if cv_results.scorer.name not in ("rmse", "mae", "log_loss"):
        print_stdout(
            "Votes are chosen by the error of their probabilities, which is steadier than a count of mistakes."
        )
    candidates_text = format_count(len(cv_results.candidates), "candidate")
    print_stdout(f"Chose a blend of {format_count(len(model.weighted_candidates), 'vote')}, out of {candidates_text}:")
    _print_members(model)
    print_stdout("The leading vote alone, with other values of k:")
    _print_validation_curve(model, validation, cv_results, model.weighted_candidates[0][0], "leading vote")
    if (temporal := summarize_forward_validation(model)) is not None:
        members_text = format_count(len(temporal.model.weighted_candidates), "vote")
        print_stdout()
        print_stdout(f"Later rows get {members_text}, chosen by predicting rows from earlier ones:")
        _print_members(temporal.model)


def _print_members(model: Model) -> None:
    for candidate, weight in model.weighted_candidates:
        print_stdout(f"{weight:>7.0%}  {candidate.description}")
    print_stdout()


def _print_validation_curve(
    model: Model,
    validation: CrossValidationConfig,
    cv_results: CVResults,
    candidate: CandidateConfig,
    marker_label: str,
) -> None:
    """Print the validation score of `candidate` at each k, with `marker_label` beside its own k."""
    scorer = cv_results.scorer
    title = scorer.full_title + " at the best threshold" * scorer.uses_best_threshold
    print_stdout(f"Validation {title} ({_describe_splits(validation, cv_results)}):")
    print_stdout(f"{'k':>5}  {scorer.title:>10}")
    has_error_counts = scorer.name == "accuracy" and model.target.sample_weights is None
    for k, error in cv_results.get_errors_by_k(candidate).items():
        count_text = (
            f"  {round(error * cv_results.row_count):>7,} of {cv_results.row_count:,}" if has_error_counts else ""
        )
        score_text = format_score_value(
            scorer, error if scorer.name == "rmse" else scorer.loss_to_value(error), _make_formatter(model)
        )
        print_stdout(f"{k:>5}  {score_text:>10}{count_text}{f'  <- {marker_label}' if k == candidate.k else ''}")
    if scorer.name == "accuracy" and uses_ranking_metric(model.target):
        print_stdout("To find a rare class, --scoring auc compares values of k better than the error does.")


def _describe_splits(validation: CrossValidationConfig, cv_results: CVResults) -> str:
    fold_count, rows_text = len(cv_results.fold_sizes), format_count(cv_results.row_count, "row")
    if validation.is_leave_one_out or cv_results.is_leave_one_out:
        return f"{rows_text}, each left out in turn"
    if validation.groups is not None:
        return f"{format_count(fold_count, 'fold')} {'in time order' if validation.is_temporal else 'of whole groups'}"
    if isinstance(validation.cv, float):
        return f"hold-out of {'a random' if validation.shuffle else 'the first'} {rows_text}"
    return format_count(fold_count, "shuffled fold" if validation.shuffle else "consecutive fold")


def _serialize_members(model: Model) -> list[dict[str, object]]:
    return [{**candidate.to_dict(), "share": weight} for candidate, weight in model.weighted_candidates]


def _serialize_temporal_ensemble(model: Model) -> dict[str, object] | None:
    if (temporal := summarize_forward_validation(model)) is None:
        return None
    error = estimate_to_json(temporal.calibration_set.error)
    return {
        "column": temporal.column_name,
        "after": temporal.last_date,
        "horizon_days": temporal.horizon_days,
        "blend": _serialize_members(temporal.model),
        "error": error.pop("value"),
        **error,
        "error_rows": len(temporal.calibration_set.rows),
    }


def _serialize_summary(training: TrainingData, model: Model, cv_results: CVResults) -> dict[str, object]:
    target, calibration_set, importances = training.target, model.calibration_set, get_importances(model)
    error = score = dict.fromkeys(["value", "standard_error", "baseline"])
    if calibration_set is not None:
        error = estimate_to_json(calibration_set.error)
        score = estimate_to_json(calibration_set.tuning_score or calibration_set.error)
    return {
        "task": target.task,
        "rows": len(training.dataset),
        "rows_without_target": len(training.lines_without_target),
        "columns": training.dataset.names,
        "left_out": training.dataset.dropped_columns,
        "target": target.name,
        "classes": None if target.classes is None else target.classes.tolist(),
        "chosen": model.weighted_candidates[0][0].to_dict(),
        "blend": _serialize_members(model),
        "by_k": [{"k": k, "error": error} for k, error in model.errors_by_k.items()],
        "validation_rows": cv_results.row_count,
        "error": error["value"],
        "standard_error": error["standard_error"],
        "baseline": error["baseline"],
        "error_rows": 0 if calibration_set is None else len(calibration_set.rows),
        "score": {"name": cv_results.scorer.title, **score, **positive_class_to_json(cv_results.scorer)},
        "ranking": {scorer.name: estimate_to_json(value) for scorer, value in estimate_ranking_scores(model).items()}
        or None,
        "thresholds": serialize_thresholds(build_held_out_ranking(model)),
        "column_importances": importances and importances.to_named_dict(model.dataset.names),
    }
