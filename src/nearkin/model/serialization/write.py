"""The model file format, and its writer: an uncompressed zip of one JSON manifest and raw arrays.

A large array has a checksum in its entry's comment, which several threads can verify as they read the array. The file
of a large model also has a *load cache* (the key "head_start"): encoders, points and the novelty reference.
"""

import json
import mmap
import struct
import zipfile
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from nearkin._atomic_file import open_atomic
from nearkin.model.conformal import CalibrationSet, ConformalConfig
from nearkin.model.cross_validation import get_importances
from nearkin.model.ensemble import Model, NoveltyReference
from nearkin.model.member import EnsembleMember
from nearkin.model.scenarios import LaterRows, Scenario, find_scenario
from nearkin.preprocessing.transform import validate_state
from nearkin.runtime.parallel import run_blocks
from nearkin.search.serialization.container import BLOCK_WORDS, compute_checksum

FORMAT_NAME = "nearkin model"
FORMAT_VERSION = 2  # `read.py` migrates earlier versions.

MANIFEST_NAME = "model.json"
FLOAT64 = np.dtype("<f8")
LABEL_TYPES = (str, int, float, bool)

# The dtypes, by entry suffix, of the arrays that the manifest stores by reference instead of as JSON lists.
EXTERNAL_DTYPES = {"f32": np.dtype("<f4"), "i32": np.dtype("<i4")}

# The settings that the key "from_format_1" denotes, also in a format 2 file that was saved from such a model.
FORMAT_1_CONFORMAL_CONFIG = ConformalConfig(is_class_conditional=False, clips_at_zero=False, skips_repeated_rows=True)

# A member's points are saved only up to this multiple of the size of the rows, which many one-hot columns exceed.
# A larger ratio trades file size for load time.
MAX_POINTS_SIZE_RATIO = 4

# A smaller entry is verified by zipfile's CRC-32, which takes a millisecond for two megabytes.
MIN_CHECKSUM_BYTES = 1 << 22

# A zip entry's local header, before its name, extra field and data. It ends with the lengths of the first two.
LOCAL_HEADER = struct.Struct("<26xHH")


def _write_entry(archive: zipfile.ZipFile, name: str, array: np.ndarray) -> None:
    entry, data = zipfile.ZipInfo(name), array.ravel().view(np.uint8)  # A fixed timestamp makes files reproducible.
    if len(data) >= MIN_CHECKSUM_BYTES:
        word_count = len(data) // 8
        words = data[: 8 * word_count].view("<u8")
        padded_tail = np.frombuffer(data[8 * word_count :].tobytes() + bytes(-len(data) % 8), "<u8")
        entry.comment = _format_checksum([compute_checksum(words, 0), compute_checksum(padded_tail, word_count)])
    archive.writestr(entry, data.data)


def read_entry(archive: zipfile.ZipFile, name: str, dtype: np.dtype, thread_count: int) -> np.ndarray:
    """Return a verified copy of the entry `name` of `archive`, so that a loaded model never depends on its file."""
    entry = archive.getinfo(name)
    if not entry.comment or archive.fp is None:
        return np.frombuffer(archive.read(entry), dtype).copy()
    file = np.frombuffer(mmap.mmap(archive.fp.fileno(), 0, access=mmap.ACCESS_READ), np.uint8)
    validate_state(0 <= entry.header_offset <= len(file) - LOCAL_HEADER.size, f"{name} has an invalid offset")
    offset = entry.header_offset + LOCAL_HEADER.size + sum(LOCAL_HEADER.unpack_from(file.data, entry.header_offset))
    validate_state(entry.file_size == entry.compress_size <= len(file[offset:]), f"{name} is truncated")
    data, words, checksums = file[offset : offset + entry.file_size], np.empty(-(-entry.file_size // 8), "<u8"), []
    words[-1:] = 0

    def process_block(start: int, stop: int) -> None:
        block = data[8 * start : 8 * stop]
        words[start:stop].view(np.uint8)[: len(block)] = block
        checksums.append(compute_checksum(words[start:stop], start))

    run_blocks(process_block, len(words), 4 * BLOCK_WORDS, thread_count)
    validate_state(_format_checksum(checksums) == entry.comment, f"{name} fails its checksum")
    return words.view(np.uint8)[: len(data)].view(dtype)


def _format_checksum(block_checksums: list[int]) -> bytes:
    return b"%016x" % (sum(block_checksums) % 2**64)


def write_model(model: Model, path: Path, novelty_reference: NoveltyReference | None = None) -> None:
    """Write `model` to `path` atomically. With a `novelty_reference`, the file also gets a load cache."""
    assert not model.needs_validation
    external_arrays: dict[str, np.ndarray] = {}
    manifest = _serialize_model(model)
    manifest["head_start"] = novelty_reference and _serialize_load_cache(model, novelty_reference)
    manifest_json = json.dumps(manifest, default=partial(_serialize_array, external_arrays))
    metadata, temporal = model.row_metadata, _get_temporal_scenario(model)
    arrays = {
        "cells": model.dataset.values,
        "target": model.target.values,
        "weights": model.target.sample_weights,
        "origins": [metadata.numbers] if metadata.line_numbers is None else [metadata.numbers, metadata.line_numbers],
        "record": _get_calibration_arrays(model.calibration_set),
        "forward-record": temporal and _get_calibration_arrays(temporal.calibration_set),
        "importances": model.calibration_set and get_importances(model),
    }
    if novelty_reference:
        arrays["ranges"] = novelty_reference.ranges
        data_bytes = model.dataset.values.nbytes + sum(array.nbytes for array in external_arrays.values())
        for index, member in enumerate(model.all_members):
            points_bytes = 8 * len(model.dataset) * (member.embedding or member.encoder).coordinate_count
            if points_bytes <= MAX_POINTS_SIZE_RATIO * data_bytes:
                arrays[f"points/{index}"] = member.source.get_rows()
    with open_atomic(path) as file, zipfile.ZipFile(file, "w") as archive:
        archive.writestr(zipfile.ZipInfo(MANIFEST_NAME), manifest_json)  # A fixed timestamp makes files reproducible.
        for name, array in arrays.items():
            if array is not None:
                _write_entry(archive, f"{name}.f64", np.ascontiguousarray(array, FLOAT64))
        for name, array in external_arrays.items():
            _write_entry(archive, name, array)


def _serialize_array(external_arrays: dict[str, np.ndarray], array: np.ndarray) -> Any:
    """Return `array` as a list, or add it to `external_arrays` and return a reference. Equal arrays share an entry."""
    suffix = next((suffix for suffix, dtype in EXTERNAL_DTYPES.items() if array.dtype.name == dtype.name), None)
    if suffix is None:
        return array.tolist()
    array = array.astype(EXTERNAL_DTYPES[suffix], copy=False)
    matches = (
        name for name, other in external_arrays.items() if other.dtype == array.dtype and np.array_equal(other, array)
    )
    name = next(matches, f"arrays/{len(external_arrays)}.{suffix}")
    external_arrays[name] = array
    return {"array": name, "shape": array.shape}


def _get_calibration_arrays(calibration: CalibrationSet | None) -> list[np.ndarray] | None:
    return calibration and [calibration.rows, calibration.y_pred, calibration.conformal_statistics]


def _serialize_model(model: Model) -> dict[str, Any]:
    dataset, target, temporal = model.dataset, model.target, _get_temporal_scenario(model)
    classes = None if target.classes is None else [serialize_label(label) for label in target.classes]
    return {
        "format": FORMAT_NAME,
        "version": FORMAT_VERSION,
        "rows": len(dataset),
        **dataset.to_dict(),
        "target": {
            "name": target.name,
            "position": target.column_index,
            "classes": classes,
            "positive": None if target.positive is None else serialize_label(target.positive),
            "threshold": target.threshold,
            "format": target.format,
            "unit": target.unit,
            "weighted": target.sample_weights is not None,
        },
        "members": [_serialize_member(member) for member in model.members],
        "background": model.prior_smoothing,
        "by_k": [{"k": k, "error": error} for k, error in model.errors_by_k.items()],
        "scoring": model.scoring,
        "scored_class": model.scored_class,
        "class_factors": [(serialize_label(label), factor) for label, factor in model.class_factors.items()],
        "origin": {
            "given": model.row_metadata.input_row_count,
            "file": model.row_metadata.file_name,
            "unit": model.row_metadata.line_unit,
        },
        "ids": model.row_metadata.ids and model.row_metadata.ids.to_dict(),
        **_serialize_calibration(model.calibration_set),
        "from_format_1": model.conformal_config == FORMAT_1_CONFORMAL_CONFIG,
        "forward": temporal and _serialize_temporal_scenario(temporal),
        "tuning": model.tuning_record and model.tuning_record.to_dict(),
    }


def _serialize_load_cache(model: Model, novelty_reference: NoveltyReference) -> dict[str, Any]:
    return {
        "encodings": [None if member.embedding else member.encoder.to_dict() for member in model.all_members],
        "far": {"encoding": novelty_reference.encoder.to_dict(), "quantiles": novelty_reference.quantiles},
    }


def _serialize_calibration(calibration: CalibrationSet | None) -> dict[str, Any]:
    if calibration is None:
        return {"error": None, "ranking": [], "outdated": False, "periods": 1}
    return {
        "error": calibration.error.to_dict(),
        "ranking": [estimate.to_dict() for estimate in calibration.ranking_estimates],
        "outdated": calibration.is_outdated,
        "periods": calibration.period_count,
    }


def _get_temporal_scenario(model: Model) -> Scenario | None:
    index = find_scenario(model.scenarios, LaterRows)
    return None if index is None else model.scenarios[index]


def _serialize_temporal_scenario(scenario: Scenario) -> dict[str, Any]:
    (condition,) = scenario.conditions
    return {
        "column": condition.column_index,
        "horizon": condition.horizon_days,
        "members": [_serialize_member(member) for member in scenario.members],
        **_serialize_calibration(scenario.calibration_set),
    }


def _serialize_member(member: EnsembleMember) -> dict[str, Any]:
    entry = member.space.get_named_choices() | {
        "calendar": member.space.date_encoder.to_dict(),
        "compact": member.space.compact,
        "votes": [{"k": k, "weights": name, "share": weight} for (k, name), weight in member.ensemble_weights.items()],
        "embedding": None,
    }
    if member.embedding is not None:
        # An embedding needs the encoder that it was learned with, which cannot be refitted after the rows change.
        entry |= {"embedding": member.embedding.to_dict(), "encoding": member.encoder.to_dict()}
    return entry


def serialize_label(label: Any) -> Any:
    """Return the class `label` as a JSON scalar, or raise ValueError."""
    scalar = label.item() if isinstance(label, np.number | np.bool_ | np.str_) else label
    if not isinstance(scalar, LABEL_TYPES):
        raise ValueError(f"The class {label!r} cannot be saved. Class labels must be strings, numbers or booleans.")
    return scalar
