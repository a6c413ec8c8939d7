"""Save and load a Dask estimator as a directory: a model file for the sample, one per shard, and a manifest.

Files are named by the hash of their content, so saving never modifies a file that the old manifest lists. Replacing the
manifest is the single atomic step that commits the new model. Loading recomputes the scales and classes from the rows.
"""

import hashlib
import json
import re
import secrets
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import dask
import numpy as np
from dask.delayed import Delayed, delayed

from nearkin._atomic_file import copy_permissions, create_scratch_directory, open_atomic
from nearkin.dask.partitions import ShardData, to_task
from nearkin.dask.source import (
    ModelShard,
    ModelSkeleton,
    build_model_shards,
    build_skeleton,
    merge_summaries,
    summarize_data,
)
from nearkin.estimators import _auto as auto
from nearkin.model.ensemble import Model
from nearkin.model.member import EnsembleMember, MetricSpaceConfig
from nearkin.model.scenarios import Scenario
from nearkin.model.serialization.read import read_model
from nearkin.model.serialization.write import serialize_label, write_model
from nearkin.neighbors.weights import Weighting
from nearkin.preprocessing.dataset import Dataset
from nearkin.preprocessing.transform import validate_state
from nearkin.search.factory import EngineName

FORMAT, VERSION = "nearkin dask model", 1

MANIFEST_NAME = "contents.json"

_FILE_NAME_PATTERN = re.compile(r"[0-9a-f]{32}\.zip")


def write_directory(sample_model: Model, skeleton: ModelSkeleton, shards: Sequence[Delayed], directory: Path) -> None:
    """Save a model to `directory`, atomically replacing any model that is there. The workers write the `shards`."""
    manifest_path = directory / MANIFEST_NAME
    if directory.is_file() or not directory.parent.is_dir():
        raise ValueError(f"Cannot write {directory}: it must be a directory, or a new name in an existing directory.")
    if manifest_path.exists() and FORMAT.encode() not in manifest_path.read_bytes():
        raise ValueError(f"Saving would replace {manifest_path}, which is not a model's. Choose another directory.")
    classes, weights = skeleton.model.target.classes, skeleton.class_weights
    labels = [] if classes is None else [*map(serialize_label, classes)]
    directory.mkdir(exist_ok=True)
    with create_scratch_directory(directory) as staging_directory:
        manifest = {
            "sample": _stage_model(sample_model, staging_directory),
            "shards": dask.compute(*(delayed(_stage_shard)(shard, staging_directory) for shard in shards)),
            "categories": [column.categories for column in skeleton.model.dataset.schema],
            "class_factors": [] if weights is None else [*zip(labels, weights.tolist(), strict=True)],
        }
        document = {"format": FORMAT, "version": VERSION, "checksum": _compute_checksum(manifest), "model": manifest}
        old_names, new_names = _read_file_names(directory), _get_file_names(manifest)
        _inherit_permissions([staging_directory / name for name in new_names], directory, old_names)
        try:
            for name in new_names:
                (staging_directory / name).replace(directory / name)
            with open_atomic(manifest_path) as file:
                file.write(json.dumps(document).encode())
        finally:  # Delete the files that the manifest does not list, old or new, because they hold training rows.
            for name in (old_names | new_names) - _read_file_names(directory):
                (directory / name).unlink(missing_ok=True)


def _inherit_permissions(staged_paths: Iterable[Path], directory: Path, old_names: set[str]) -> None:
    """Give each staged file the permissions of the file of its name, or else of the old model's most restricted file.

    Changed rows get a new file name, and may move between shards, so most staged files have no single predecessor.
    """
    old_paths = [path for name in [*sorted(old_names), MANIFEST_NAME] if (path := directory / name).exists()]
    if old_paths:
        most_restricted = min(old_paths, key=lambda path: (path.stat().st_mode & 0o077).bit_count())
        for staged_path in staged_paths:
            copy_permissions(path if (path := directory / staged_path.name).exists() else most_restricted, staged_path)


def _read_file_names(directory: Path) -> set[str]:
    """Return the file names that the manifest in `directory` lists, or an empty set if it has no valid manifest."""
    try:
        return _get_file_names(_read_manifest(directory))
    except ValueError:
        return set()


def _stage_shard(shard: ModelShard, staging_directory: Path) -> str:
    """Write the rows of `shard` as a model file. That format requires a member, so it gets an unused placeholder."""
    if not staging_directory.is_dir():
        raise ValueError(f"A worker cannot access {staging_directory.parent}. Save to a shared file system.")
    data, space = shard.data, MetricSpaceConfig(metric="euclidean", scale="none", ties="fair")
    member = EnsembleMember(
        dataset=data.dataset, target=data.target, space=space, ensemble_weights={Weighting(1, "uniform"): 1.0}
    )
    scenarios = (Scenario((member,)),)
    model = Model(dataset=data.dataset, target=data.target, scenarios=scenarios, explicit_row_metadata=data.metadata)
    return _stage_model(model, staging_directory)


def _stage_model(model: Model, staging_directory: Path) -> str:
    """Write `model` into `staging_directory`, and return its content-addressed file name."""
    write_model(model, temporary_path := staging_directory / secrets.token_hex(16))
    return temporary_path.replace(staging_directory / _compute_file_name(temporary_path)).name


def _compute_file_name(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()[:32] + ".zip"


def _compute_checksum(manifest: dict[str, Any]) -> str:
    return hashlib.sha256(json.dumps(manifest).encode()).hexdigest()


def _get_file_names(manifest: dict[str, Any]) -> set[str]:
    return {manifest["sample"], *manifest["shards"]}


def read_directory(directory: Path, engine: EngineName) -> tuple[Any, ModelSkeleton, Sequence[Delayed]]:
    """Return the sample's local estimator, the skeleton and the shards of the model that is saved in `directory`."""
    manifest = _read_manifest(directory)
    local_estimator = auto.load(_verify_file(directory / manifest["sample"]), engine=engine)
    model: Model = local_estimator.model_
    reference = to_task(model.dataset.take(np.arange(0)))
    partitions = dask.persist(*(delayed(_read_shard)(directory / name, reference) for name in manifest["shards"]))
    summary = merge_summaries(dask.compute(*map(delayed(summarize_data), partitions)))
    try:
        validate_state(summary.target.task == model.target.task, "the shards and the sample have different tasks")
        validate_state(
            summary.row_count >= max(member.k for member in model.all_members), "k exceeds the number of rows"
        )
        pairs = zip(model.dataset.schema, manifest["categories"], strict=True)
        schema = tuple(replace(column, categories=tuple(map(str, names))) for column, names in pairs)
        model = replace(model, dataset=replace(model.dataset, schema=schema))
        skeleton = build_skeleton(model, summary, dict(manifest["class_factors"]) or None, engine)
    except (ValueError, LookupError, TypeError) as error:
        raise _make_corruption_error(directory, error) from None
    return local_estimator, skeleton, build_model_shards(skeleton, partitions)


def _read_manifest(directory: Path) -> dict[str, Any]:
    """Read and validate the manifest in `directory`, and return its "model" entry."""
    if not (directory / MANIFEST_NAME).is_file():
        raise ValueError(f"{directory} is not the directory of a Dask estimator. For a model file, use nearkin.load.")
    try:
        document = json.loads((directory / MANIFEST_NAME).read_bytes())
        validate_state(document["format"] == FORMAT and document["version"] >= 1, "unknown format")
        if (version := document["version"]) <= VERSION:
            manifest: dict[str, Any] = document["model"]
            validate_state(document["checksum"] == _compute_checksum(manifest), f"checksum mismatch in {MANIFEST_NAME}")
            validate_state(len(manifest["shards"]) > 0, "no shard is listed")
            validate_state(all(map(_FILE_NAME_PATTERN.fullmatch, _get_file_names(manifest))), "invalid file name")
            return manifest
    except (ValueError, LookupError, TypeError, RecursionError) as error:
        raise _make_corruption_error(directory, error) from None
    raise ValueError(f"{directory} is in Dask format {version}; this nearkin reads up to {VERSION}. Upgrade nearkin.")


def _verify_file(path: Path) -> Path:
    """Return `path` if it exists and its content matches the hash in its name, and otherwise raise ValueError."""
    if not path.is_file():
        raise ValueError(
            f"{path} is missing. The client and all workers need the model's whole directory at that path."
        )
    if _compute_file_name(path) != path.name:
        raise _make_corruption_error(path.parent, f"checksum mismatch in {path.name}")
    return path


def _read_shard(path: Path, reference: Dataset) -> ShardData:
    """Read the rows in the model file `path`, whose schema must match that of `reference`."""
    model = read_model(_verify_file(path))
    if _describe_schema(model.dataset) != _describe_schema(reference):
        raise _make_corruption_error(path.parent, f"{path.name} and the sample have different columns")
    metadata = model.row_metadata
    return ShardData(dataset=model.dataset, target=model.target, metadata=metadata, has_custom_ids=bool(metadata.ids))


def _describe_schema(dataset: Dataset) -> list[tuple[str, str, int]]:
    return [(column.name, column.kind, getattr(column, "length", 1)) for column in dataset.schema]


def _make_corruption_error(directory: Path, reason: object) -> ValueError:
    return ValueError(f"{directory} is not a saved Dask estimator, or is damaged ({reason}). Fit the model again.")
