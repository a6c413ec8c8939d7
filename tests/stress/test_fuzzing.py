"""Corrupted models and tables must either raise ValueError or work. NEARKIN_FUZZ multiplies the cases."""

import io
import json
import os
import zipfile
from pathlib import Path

import numpy as np
import pytest
from saved_models import MODEL_PATHS, get_test_id, read_queries

from nearkin import AutoKNNClassifier, load, read_table
from nearkin.model.serialization.write import EXTERNAL_DTYPES
from nearkin.report import write_report

CASE_MULTIPLIER = int(os.environ.get("NEARKIN_FUZZ", "1"))
TESTS_DIRECTORY = Path(__file__).parents[1]

EDGE_VALUES = [
    None,
    True,
    -1,
    0,
    1,
    3,
    2**31,
    10**30,
    -0.5,
    1e-320,
    1e308,
    float("nan"),
    float("inf"),
    "",
    "x",
    [],
    [[]],
    {},
]
EDGE_FLOATS = [-1, 0.5, 99, 2.0**63, 3e38, 1e149, -1e300, np.nan, np.inf]
EDGE_INTEGERS = [-1, 0, 1, 99, 2**31 - 1, -(2**31)]
CSV_FRAGMENTS = [
    *(bytes([byte]) for byte in b"\"',;\t\n\r \0#.-e/:%\xff\xe4"),
    b"\n\n",
    b"1e999",
    b"NaN",
    b"9" * 40,
    b"2024-02-30",
]


def iter_locations(value, rng):
    """Yield each (container, key) in `value`, but one item per list, so rare and common keys are equally likely."""
    if value and isinstance(value, dict | list):
        for key in value if isinstance(value, dict) else [rng.integers(len(value))]:
            yield value, key
            yield from iter_locations(value[key], rng)


def mutate_manifest(manifest, rng):
    """Replace, delete or duplicate one random value of `manifest`."""
    locations = [*iter_locations(manifest, rng)]
    container, key = locations[rng.integers(len(locations))]
    if (draw := rng.random()) < 0.1:
        del container[key]
    elif draw < 0.3 and isinstance(container, list):
        container.append(container[key])
    else:
        container[key] = EDGE_VALUES[rng.integers(len(EDGE_VALUES))]
    return manifest


def corrupt_model(path, rng):
    with zipfile.ZipFile(path) as archive:
        entries = {name: archive.read(name) for name in archive.namelist()}
    if rng.random() < 0.7:
        entries["model.json"] = json.dumps(mutate_manifest(json.loads(entries["model.json"]), rng))
    else:
        name = rng.choice([name for name, entry in entries.items() if entry][1:])
        values = np.frombuffer(entries[name], (EXTERNAL_DTYPES | {"f64": "<f8"})[name[-3:]]).copy()
        values[rng.integers(len(values))] = rng.choice(EDGE_INTEGERS if values.dtype.kind == "i" else EDGE_FLOATS)
        entries[name] = values[: None if rng.random() < 0.8 else -1].tobytes()
    with zipfile.ZipFile(content := io.BytesIO(), "w") as archive:
        for name, entry in entries.items():
            archive.writestr(str(name), entry)
    return content.getvalue()


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("path", MODEL_PATHS, ids=get_test_id)
def test_corrupted_model_is_rejected_or_usable(path, tmp_path):
    queries, rejected_count, failed_count, predicted_count = read_queries(path), 0, 0, 0
    for seed in range(30 * CASE_MULTIPLIER):
        (tmp_path / "m").write_bytes(corrupt_model(path, np.random.default_rng(seed)))
        try:
            model = load(tmp_path / "m")
        except ValueError as error:
            assert any(phrase in str(error) for phrase in ("damaged", "Upgrade", "The rows contain")), seed
            rejected_count += 1
            continue
        try:
            predictions = model.predict(queries)
        except ValueError:  # Rarely, the mutation changes a column's name or type.
            failed_count += 1
            continue
        assert len(predictions) == len(queries)
        (model.predict_set if hasattr(model, "classes_") else model.predict_interval)(queries)
        assert str(model.explain(queries)[0]) and len(model.audit())
        if predicted_count % 4 == 0 or CASE_MULTIPLIER > 1:  # This learns and validates the model again.
            model.remove(5).save(tmp_path / "again")
        if predicted_count % 20 == 0:
            write_report(model, tmp_path / "r.html")
        predicted_count += 1
    assert (
        rejected_count > 10 * CASE_MULTIPLIER
        and predicted_count >= CASE_MULTIPLIER
        and failed_count <= predicted_count / 2
    )


@pytest.mark.parametrize("shard", range(4))
def test_corrupted_table_is_rejected_or_usable(shard, tmp_path):
    files, read_count = (
        sorted(path for path in (TESTS_DIRECTORY / "io/awkward").iterdir() if path.suffix not in ("", ".json")),
        0,
    )
    for seed in range(shard, 240 * CASE_MULTIPLIER, 4):
        rng = np.random.default_rng(seed)
        content = bytearray(files[seed % len(files)].read_bytes())
        for offset in rng.integers(len(content), size=rng.integers(1, 3)):
            fragment = CSV_FRAGMENTS[rng.integers(len(CSV_FRAGMENTS))]
            content[offset : offset + rng.choice([0, 1, 9, 2000], p=[0.5, 0.3, 0.15, 0.05])] = fragment
        (tmp_path / "t.csv").write_bytes(content)
        try:
            table = read_table(tmp_path / "t.csv")
            model = AutoKNNClassifier(plain=True, k=1).fit(table, np.arange(len(table)) % 2)
        except ValueError:
            continue
        assert len(model.predict(table)) == len(table)
        read_count += 1
    assert read_count > 4 * CASE_MULTIPLIER
