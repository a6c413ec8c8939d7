"""Reading and migrating a model file, which is untrusted input. Nothing in it is executed.

Indexes are rebuilt from the rows, so no array index that a kernel dereferences comes from the file, except class
indices, which are validated here, and those that each transform validates itself.
"""

import json
import math
import zipfile
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

from nearkin.metric_learning import EMBEDDINGS
from nearkin.metrics.evaluation import Estimate
from nearkin.metrics.scorers import resolve_scorer
from nearkin.model.conformal import CalibrationSet, ConformalConfig
from nearkin.model.ensemble import Model, NoveltyReference
from nearkin.model.importance import Importances
from nearkin.model.member import EnsembleMember, MetricSpaceConfig, check_weighting
from nearkin.model.metadata import RowMetadata, TuningRecord
from nearkin.model.scenarios import LaterRows, Scenario
from nearkin.model.serialization.write import (
    EXTERNAL_DTYPES,
    FLOAT64,
    FORMAT_1_CONFORMAL_CONFIG,
    FORMAT_NAME,
    FORMAT_VERSION,
    LABEL_TYPES,
    MANIFEST_NAME,
    read_entry,
    serialize_label,
)
from nearkin.preprocessing.column_types.datetime import CyclicalDateEncoder, find_last_day, is_date
from nearkin.preprocessing.conversion import to_exact_array
from nearkin.preprocessing.dataset import Dataset
from nearkin.preprocessing.encoder import Encoder
from nearkin.preprocessing.row_ids import RowIds
from nearkin.preprocessing.target import Target
from nearkin.preprocessing.transform import are_valid_indices, validate_state
from nearkin.runtime.parallel import resolve_thread_count

# More candidates than tuning puts in any ensemble. It bounds the searches that a file can cause.
MAX_ENSEMBLE_SIZE = 32

# What zipfile, json and the validation below raise for a file that `write_model` did not produce.
_CORRUPTION_ERRORS = (
    zipfile.BadZipFile,
    ValueError,
    LookupError,
    TypeError,
    EOFError,
    RuntimeError,
    OverflowError,
    OSError,
)


class _Archive(zipfile.ZipFile):
    thread_count = 1


def is_model_file(path: Path) -> bool:
    """Return whether `path` has the signature of a model file. A pipe is not read, since that would consume it."""
    if not path.is_file():
        return False
    with path.open("rb") as file:
        prefix = file.read(30 + len(MANIFEST_NAME))  # The name of a zip's first entry follows a 30-byte header.
    return prefix.startswith(b"PK") and prefix.endswith(MANIFEST_NAME.encode())


def read_model(path: Path, n_jobs: int | None = None) -> Model:
    """Load the model at `path`, which will use `n_jobs` threads. Raise ValueError if the file is invalid."""
    thread_count = resolve_thread_count(n_jobs)
    with path.open("rb") as file:
        try:
            with _Archive(file) as archive:
                archive.thread_count = thread_count
                manifest = _read_manifest(archive)
                if (version := manifest["version"]) <= FORMAT_VERSION:
                    model = _restore_model(archive, _migrate_format_1(manifest) if version == 1 else manifest, n_jobs)
                    load_cache = manifest.get("head_start")
                    return _apply_load_cache(archive, load_cache, model) if load_cache else model
        except _CORRUPTION_ERRORS as error:
            raise ValueError(f"{path} is not a nearkin model, or is damaged ({error}). Fit the model again.") from None
    raise ValueError(
        f"{path} is in model format {version}, and this nearkin reads up to {FORMAT_VERSION}. Upgrade nearkin."
    )


def _read_manifest(archive: _Archive) -> Any:
    """Parse the manifest of `archive`, with each array reference replaced by its array."""
    # Without compression, nothing read can be larger than the file.
    validate_state(all(entry.compress_type == zipfile.ZIP_STORED for entry in archive.infolist()), "it is compressed")
    read_cached = cache(lambda name: read_entry(archive, name, EXTERNAL_DTYPES[name[-3:]], archive.thread_count))

    def resolve_array(entry: dict[str, Any]) -> Any:
        # A mapping by column name can have the same keys as a reference.
        if entry.keys() != {"array", "shape"} or not isinstance(entry["shape"], list):
            return entry
        return read_cached(entry["array"]).reshape(entry["shape"])

    manifest = json.loads(archive.read(MANIFEST_NAME), object_hook=resolve_array)
    validate_state(manifest["format"] == FORMAT_NAME and manifest["version"] >= 1, "unknown format")
    return manifest


def _migrate_format_1(manifest: dict[str, Any]) -> dict[str, Any]:
    """Return `manifest` with each key that format 2 added, set to the value that preserves the model's predictions."""
    parser_defaults = {"format": None, "first_year": 1969, "unit": "", "errors_are_labels": True}
    manifest["columns"] = [column | parser_defaults for column in manifest["columns"]]
    for member in manifest["members"]:
        member["embedding"], member["calendar"] = member["warp"], {"cycles": [], "trendless": []}
        member["compact"] = False
        if member["warp"]:
            member["encoding"] = {"metric": member["metric"]} | dict.fromkeys(["scaled", "one-hot"], member["encoding"])
    manifest["target"] |= {"format": None, "unit": "", "positive": None, "threshold": None}
    classes = manifest["target"]["classes"]
    scored_class = str(classes[1]) if manifest["scoring"] == "f1" and len(classes) == 2 else None
    return manifest | {
        "scored_class": scored_class,
        "outdated": False,
        "ranking": [],
        "periods": 1,
        "are_identified": False,
        "ids": None,
        "from_format_1": True,
        "forward": None,
    }


def _restore_model(archive: _Archive, manifest: dict[str, Any], n_jobs: int | None) -> Model:
    row_count = manifest["rows"]
    validate_state(row_count > 0 and len(manifest["columns"]) > 0, "no training rows")
    dataset = Dataset.from_dict(manifest, _read_array(archive, "cells", (row_count, len(manifest["columns"]))))
    target = _restore_target(manifest["target"], _read_array(archive, "target", (row_count,)))
    if manifest["target"]["weighted"]:
        target = replace(target, sample_weights=(weights := _read_array(archive, "weights", (row_count,))))
        validate_state(bool(((weights > 0) & np.isfinite(weights)).all()), "a sample weight is not positive and finite")
    smoothing = float(manifest["background"])
    validate_state(smoothing == 0 or target.classes is not None, "a regressor has prior smoothing")

    def restore_ensemble(entries: list[dict[str, Any]]) -> tuple[EnsembleMember, ...]:
        validate_state(0 < sum(len(entry["votes"]) for entry in entries) <= MAX_ENSEMBLE_SIZE, "invalid ensemble size")
        members = tuple(_restore_member(entry, dataset, target, n_jobs) for entry in entries)
        total = smoothing + sum(weight for member in members for weight in member.ensemble_weights.values())
        validate_state(0 <= smoothing < 1 and math.isclose(total, 1), "the ensemble weights do not sum to 1")
        return members

    members = restore_ensemble(manifest["members"])
    calibration = _restore_calibration(archive, "record", manifest, target)
    calibration = calibration and calibration._replace(importances=_restore_importances(archive, len(dataset.schema)))
    scenarios, tuning = [Scenario(members, calibration)], manifest.get("tuning")
    if (temporal := manifest["forward"]) is not None:
        scenarios.append(_restore_temporal_scenario(archive, temporal, restore_ensemble(temporal["members"])))
    factors = {serialize_label(label): float(factor) for label, factor in manifest["class_factors"]}
    validate_state(
        all(0 < factor < math.inf for factor in factors.values()), "a class weight is not positive and finite"
    )
    validate_state(not factors or target.sample_weights is not None, "the class weights are not applied")
    return Model(
        dataset=dataset,
        target=target,
        scenarios=tuple(scenarios),
        errors_by_k={int(point["k"]): float(point["error"]) for point in manifest["by_k"]},
        prior_smoothing=smoothing,
        scoring=resolve_scorer(manifest["scoring"], target).name,
        explicit_row_metadata=_restore_row_metadata(manifest, _read_array(archive, "origins", (-1, row_count))),
        class_factors=factors,
        scored_class=None if manifest["scored_class"] is None else str(manifest["scored_class"]),
        conformal_config=FORMAT_1_CONFORMAL_CONFIG if manifest["from_format_1"] else ConformalConfig(),
        tuning_record=None if tuning is None else TuningRecord.from_dict(tuning, row_count),
    )


def _apply_load_cache(archive: _Archive, entry: dict[str, Any], model: Model) -> Model:
    """Return `model` with the precomputed encoders, points and novelty reference in `entry`."""
    dataset, restored = model.dataset, dict[EnsembleMember, EnsembleMember]()
    for index, (member, encoding) in enumerate(zip(model.all_members, entry["encodings"], strict=True)):
        encoder, points = member.encoder if member.embedding else Encoder.from_dict(encoding, dataset), None
        if f"points/{index}.f64" in archive.namelist():
            points = _read_array(
                archive, f"points/{index}", (len(dataset), (member.embedding or encoder).coordinate_count)
            )
        restored[member] = replace(member, fixed_encoder=encoder, precomputed_points=points)
    quantiles = np.array(entry["far"]["quantiles"], np.float64).reshape(-1, 2)
    validate_state(
        len(quantiles) in (1, 2) and ((quantiles > 0) & (quantiles < np.inf)).all(), "invalid distance quantiles"
    )
    ranges = _read_array(archive, "ranges", (2, len(dataset.schema)))
    reference = NoveltyReference(Encoder.from_dict(entry["far"]["encoding"], dataset), quantiles, ranges)
    return model.map_members(restored.__getitem__, novelty_reference=reference)


def _restore_temporal_scenario(
    archive: _Archive, entry: dict[str, Any], members: tuple[EnsembleMember, ...]
) -> Scenario:
    dataset, column_index, horizon = members[0].dataset, int(entry["column"]), float(entry["horizon"])
    is_valid = column_index >= 0 and is_date(dataset.schema[column_index]) and 0 < horizon < math.inf
    validate_state(is_valid, "the temporal scenario has an invalid date column or horizon")
    calibration = _restore_calibration(archive, "forward-record", entry, members[0].target)
    return Scenario(
        members, calibration, (LaterRows(column_index, find_last_day(dataset.values[:, column_index]), horizon),)
    )


def _read_array(archive: _Archive, name: str, shape: tuple[int, ...]) -> np.ndarray:
    values = read_entry(archive, f"{name}.f64", FLOAT64, archive.thread_count)
    return values.reshape(shape).astype(np.float64, copy=False)


def _restore_target(entry: dict[str, Any], values: np.ndarray) -> Target:
    name, column_index, classes = str(entry["name"]), entry["position"], entry["classes"]
    validate_state(
        column_index is None or (isinstance(column_index, int) and column_index >= 0), "invalid target column index"
    )
    validate_state(bool(np.isfinite(values).all()), "a target value is not finite")
    if classes is None:
        validate_state(entry["format"] in (None, "", ".", ","), "unknown target number format")
        return Target(values, name=name, column_index=column_index, format=entry["format"], unit=str(entry["unit"]))
    validate_state(
        isinstance(classes, list) and all(isinstance(label, LABEL_TYPES) for label in classes), "invalid classes"
    )
    validate_state(classes == sorted(set(classes)), "the classes are not sorted and distinct")
    validate_state(are_valid_indices(values, len(classes)), "a class index is out of range")
    labels = np.array(classes, object) if isinstance(classes[0], str) else to_exact_array(classes)
    positive, threshold = entry["positive"], entry["threshold"]
    validate_state(positive is None or positive in classes, "the positive class is unknown")
    validate_state(threshold is None or (positive is not None and 0 < threshold <= 1), "invalid decision threshold")
    return Target(values.astype(np.int64), labels, name, column_index, positive=positive, threshold=threshold)


def _restore_row_metadata(manifest: dict[str, Any], arrays: np.ndarray) -> RowMetadata:
    entry, ids = manifest["origin"], manifest["ids"]
    validate_state(
        are_valid_indices(arrays, 2**53) and are_valid_indices(arrays[0], entry["given"]),
        "a row number is out of range",
    )
    numbers, *line_numbers = arrays.astype(np.int64)
    validate_state(bool((np.diff(numbers) > 0).all()), "the row numbers are not ascending")
    return RowMetadata(
        numbers=numbers,
        input_row_count=int(entry["given"]),
        line_numbers=line_numbers[0] if line_numbers else None,
        file_name=str(entry["file"]),
        line_unit=str(entry["unit"]),
        ids=None if ids is None else RowIds.from_dict(ids, len(numbers)),
    )


def _restore_calibration(
    archive: _Archive, array_name: str, entry: dict[str, Any], target: Target
) -> CalibrationSet | None:
    if not entry["error"]:
        return None
    rows, y_pred, statistics = arrays = _read_array(archive, array_name, (3, -1))
    has_valid_classes = target.classes is None or are_valid_indices(y_pred, target.output_count)
    is_valid = has_valid_classes and len(rows) > 0 and np.isfinite(arrays).all() and (statistics >= 0).all()
    validate_state(is_valid and are_valid_indices(rows, len(target.values)), "invalid calibration set")
    validate_state(len(entry["ranking"]) in (0, 2), "invalid ranking scores")
    return CalibrationSet(
        rows=rows.astype(np.int64),
        y_pred=y_pred.astype(target.values.dtype),
        conformal_statistics=statistics,
        error=_restore_estimate(entry["error"]),
        ranking_estimates=tuple(map(_restore_estimate, entry["ranking"])),
        is_outdated=bool(entry["outdated"]),
        period_count=min(max(int(entry["periods"]), 1), len(rows)),
    )


def _restore_estimate(entry: dict[str, Any]) -> Estimate:
    return Estimate(float(entry["value"]), float(entry["standard_error"]), float(entry["baseline"]))


def _restore_importances(archive: _Archive, column_count: int) -> Importances | None:
    if "importances.f64" not in archive.namelist():
        return None
    estimates = _read_array(archive, "importances", (2, column_count))
    validate_state(not np.isinf(estimates).any() and not np.isnan(estimates).all(axis=1).any(), "invalid importances")
    return Importances(*estimates)


def _restore_member(entry: dict[str, Any], dataset: Dataset, target: Target, n_jobs: int | None) -> EnsembleMember:
    space = MetricSpaceConfig(
        metric=entry["metric"],
        scale=entry["scale"],
        ties=entry["ties"],
        learned=entry["learned"],
        date_encoder=CyclicalDateEncoder.from_dict(entry["calendar"], dataset),
        compact=bool(entry["compact"]),
    )
    weights = {check_weighting(item["k"], item["weights"]): float(item["share"]) for item in entry["votes"]}
    member = EnsembleMember(dataset=dataset, target=target, space=space, ensemble_weights=weights, n_jobs=n_jobs)
    validate_state(member.k <= len(dataset), "k exceeds the row count")
    validate_state(all(weight > 0 for weight in weights.values()), "an ensemble weight is not positive")
    if entry["embedding"] is None:
        return member
    encoder = Encoder.from_dict(entry["encoding"], dataset)
    embedding = EMBEDDINGS[space.learned].from_dict(entry["embedding"], encoder.coordinate_count)
    return replace(member, fixed_encoder=encoder, embedding=embedding)
