"""Model files from released versions. Never regenerate them: a new format gets a new directory."""

import json
import zipfile

import numpy as np
import pytest
from numpy.testing import assert_allclose
from saved_models import MODEL_PATHS, SAVED_DIRECTORY, get_test_id, read_expected, read_queries

from nearkin import load
from nearkin.metric_learning import EMBEDDINGS
from nearkin.model.serialization.write import FORMAT_VERSION, MANIFEST_NAME
from nearkin.preprocessing.column_types import COLUMN_TYPES
from nearkin.preprocessing.column_types.datetime import CyclicalDateEncoder
from nearkin.preprocessing.column_types.target_encoding import LowDiscrepancyEncoder, TargetEncoder

LATEST_PATHS = [path for path in MODEL_PATHS if path.parent.name == f"format-{FORMAT_VERSION}"]


def test_every_format_version_has_fixtures():
    assert {directory.name for directory in SAVED_DIRECTORY.iterdir()} >= {
        f"format-{version}" for version in range(1, FORMAT_VERSION + 1)
    }


@pytest.mark.parametrize("path", MODEL_PATHS, ids=get_test_id)
@pytest.mark.parametrize("resave", [False, True])
def test_load_reproduces_recorded_outputs(path, resave, tmp_path):
    model, queries, expected = load(path), read_queries(path), read_expected(path)
    if resave:
        model.save(tmp_path / "resaved")
        model = load(tmp_path / "resaved")
    tolerance = 1e-9 if path.parent.name == "format-1" else 1e-5  # CPUs round the float32 of features differently.
    if "sets" in expected:
        assert_allclose(model.predict_proba(queries), expected["probabilities"], atol=tolerance)
        assert model.predict_set(queries, 0.8) == expected["sets"]
    else:
        assert_allclose(model.predict_interval(queries, 0.8), expected["intervals"], rtol=tolerance)
    explanation = model.explain(queries)[0]
    assert (explanation.rows[0], explanation.lines is None or explanation.lines[0]) == (
        expected["row"],
        expected["line"],
    )
    assert np.isclose(model.by_k_.get(model.chosen_["k"], 0), expected["error"])
    if "predictions" in expected:  # Recorded since format 2.
        predictions = expected["predictions"] if "sets" in expected else pytest.approx(expected["predictions"], 1e-5)
        assert model.predict(queries).tolist() == predictions
        assert (None if explanation.ids is None else explanation.ids[0]) == expected["id"]
        assert model.expected_error_ == pytest.approx(expected["expected_error"])
        if model.by_k_:  # Otherwise the file has none.
            assert model.column_importances_ == expected["importances"]


def read_manifest(path):
    with zipfile.ZipFile(path) as archive:
        return json.loads(archive.read(MANIFEST_NAME))


def collect_nonempty_keys(value):
    """Return the keys with a truthy value at any depth of `value`."""
    if isinstance(value, dict):
        return {key for key, child in value.items() if child} | collect_nonempty_keys([*value.values()])
    return set().union(*map(collect_nonempty_keys, value)) if isinstance(value, list) else set()


def test_latest_fixtures_cover_every_column_type_and_embedding():
    manifests = [*map(read_manifest, LATEST_PATHS)]
    assert {column["kind"] for manifest in manifests for column in manifest["columns"]} == {
        kind.kind for kind in COLUMN_TYPES
    }
    ensembles = [*manifests, *(manifest["forward"] for manifest in manifests if manifest["forward"])]
    members = [member for ensemble in ensembles for member in ensemble["members"]]
    assert {member["learned"] for member in members if member["embedding"]} == {*EMBEDDINGS}
    encodings = {
        encoding.name
        for encoding in (
            *(kind.encoding for kind in COLUMN_TYPES),
            LowDiscrepancyEncoder,
            TargetEncoder,
            CyclicalDateEncoder,
        )
    }
    assert collect_nonempty_keys([member.get("encoding") for member in members]) >= encodings


def test_latest_fixtures_cover_every_optional_field():
    manifests = [*map(read_manifest, LATEST_PATHS)]
    assert collect_nonempty_keys(manifests) >= manifests[0].keys() - {"from_format_1"}
    assert collect_nonempty_keys(manifests) >= {
        "weighted",
        "threshold",
        "cycles",
        "trendless",
        "held_out",
        "spreads",
        "file",
    }
    assert any(manifest["origin"]["given"] > manifest["rows"] for manifest in manifests)
    entries = [entry for path in LATEST_PATHS for entry in zipfile.Path(path).root.infolist()]
    assert {entry.filename for entry in entries} >= {"points/0.f64", "forward-record.f64", "importances.f64"}
    assert any(entry.comment for entry in entries)
