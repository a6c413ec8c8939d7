import json
import os
import zipfile
from dataclasses import replace

import numpy as np
import polars as pl
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from nearkin import AutoKNNClassifier, AutoKNNRegressor, load
from nearkin.model.member import EnsembleMember, MetricSpaceConfig
from nearkin.model.serialization.read import read_model
from nearkin.model.serialization.write import write_model
from nearkin.neighbors.weights import Weighting

FRAME = pl.DataFrame({"size": [1.0, 2, None, 4, 5, 6], "色泽": ["青", "黑", "青", None, "黑", "青"]})


@pytest.fixture
def model_path(tmp_path):
    path = tmp_path / "m.nearkin"
    AutoKNNClassifier(k=[1, 2], cv=2).fit(FRAME, list("aabbab")).save(path)
    return path


def rewrite_archive(path, edit=None, compression=zipfile.ZIP_STORED, **arrays):
    with zipfile.ZipFile(path) as archive:
        contents = {name: archive.read(name) for name in archive.namelist()}
    manifest = json.loads(contents["model.json"])
    if edit:
        edit(manifest)
    contents["model.json"] = json.dumps(manifest)
    contents |= {f"{name}.f64": np.array(values, "<f8").tobytes() for name, values in arrays.items()}
    with zipfile.ZipFile(path, "w", compression) as archive:
        for name, content in contents.items():
            archive.writestr(name, content)


@pytest.mark.parametrize("y", [list("aabbab"), [7, 7, -1, -1, 7, 3], [True, False] * 3, [1.0, 2.0] * 3])
def test_load_restores_classifier(y, tmp_path):
    model = AutoKNNClassifier(k=[1, 2], cv=2).fit(FRAME, y)
    model.save(tmp_path / "m")
    loaded = load(tmp_path / "m")
    assert_array_equal(loaded.predict_proba(FRAME), model.predict_proba(FRAME))
    assert repr(loaded.predict(FRAME).tolist()) == repr(model.predict(FRAME).tolist())
    assert (loaded.chosen_, loaded.by_k_) == (model.chosen_, model.by_k_)


def test_load_restores_regressor(tmp_path):
    model = AutoKNNRegressor().fit(FRAME, [0.1, 2, 3, 4, 5, 6])
    model.save(tmp_path / "m")
    assert isinstance(load(tmp_path / "m"), AutoKNNRegressor)
    assert_array_equal(load(tmp_path / "m").predict(FRAME), model.predict(FRAME))


def test_read_model_restores_weighted_sum_of_members(model_path):
    model = read_model(model_path)
    space = MetricSpaceConfig(metric="manhattan", scale="minmax", ties="fair")
    member_k1, member_k4 = (
        EnsembleMember(
            dataset=model.dataset, target=model.target, space=space, ensemble_weights={Weighting(k, "uniform"): 1}
        )
        for k in (1, 4)
    )
    members = (
        replace(member_k1, ensemble_weights={Weighting(1, "uniform"): 0.25}),
        replace(member_k4, ensemble_weights={Weighting(4, "uniform"): 0.5}),
    )
    write_model(model.replace_members(members, prior_smoothing=0.25), model_path)
    expected = (
        0.25 * member_k1.predict_outputs(model.dataset, [member_k1.ensemble_weights])[0]
        + 0.5 * member_k4.predict_outputs(model.dataset, [member_k4.ensemble_weights])[0]
        + 0.25 * 0.5
    )
    assert_allclose(read_model(model_path).predict_outputs(model.dataset), expected)


SCALED = {"numbers": [0], "flagged": [True], "medians": [4], "center": [3], "spread": [2], "ranks": []}
ENCODING = {"metric": "euclidean", "scaled": SCALED, "one-hot": {"slots": [[[2], [0], [1], [-1]]]}}
EMBEDDING = {"coordinates": [0], "starts": [0, 2], "places": [0, 1], "own": [0, 1], "shared": []}


@pytest.mark.parametrize(
    "corruption",
    [{"coordinates": [99]}, {"starts": [0, 3]}, {"starts": [1, 2]}, {"places": [1, 1]}, {"own": [0]}, {"shared": [1]}],
)
def test_load_rejects_invalid_embedding(model_path, corruption):
    rewrite_archive(model_path, lambda manifest: manifest["members"][0].update(encoding=ENCODING))
    rewrite_archive(model_path, lambda manifest: manifest["members"][0].update(learned="columns", embedding=EMBEDDING))
    assert len(load(model_path).predict(FRAME)) == len(FRAME)
    rewrite_archive(model_path, lambda manifest: manifest["members"][0].update(embedding=EMBEDDING | corruption))
    with pytest.raises(ValueError, match="damaged"):
        load(model_path)


def test_save_is_byte_reproducible(model_path, tmp_path):
    AutoKNNClassifier(k=[1, 2], cv=2).fit(FRAME, list("aabbab")).save(tmp_path / "again")
    assert (tmp_path / "again").read_bytes() == model_path.read_bytes()


def test_failed_save_preserves_existing_file(model_path, monkeypatch):
    before = model_path.read_bytes()

    def raise_disk_full(descriptor):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(os, "fsync", raise_disk_full)
    with pytest.raises(OSError, match=r"No space left.*m\.nearkin"):
        AutoKNNRegressor().fit(FRAME, range(6)).save(model_path)
    assert model_path.read_bytes() == before
    assert list(model_path.parent.iterdir()) == [model_path]


def test_save_preserves_file_mode(model_path):
    model_path.chmod(0o600)
    mode = model_path.stat().st_mode
    load(model_path).save(model_path)
    assert model_path.stat().st_mode == mode


def test_load_rejects_newer_format(model_path):
    rewrite_archive(model_path, lambda manifest: manifest.update(version=99))
    with pytest.raises(ValueError, match=r"format 99.*Upgrade"):
        load(model_path)


@pytest.mark.parametrize(
    "corruption",
    [
        {"edit": lambda manifest: manifest.update(rows=7)},
        {"edit": lambda manifest: manifest.update(members=[])},
        {"edit": lambda manifest: manifest.pop("target")},
        {"edit": lambda manifest: manifest["members"][0]["votes"][0].update(k=7)},
        {"edit": lambda manifest: manifest["members"][0]["votes"][0].update(k=0)},
        {"edit": lambda manifest: manifest["members"][0].update(metric="eval")},
        {"edit": lambda manifest: manifest["columns"][1].update(categories=["青"])},
        {"edit": lambda manifest: manifest["target"].update(classes=["a"])},
        {"target": [0, 0, 1, 1, 0, -1]},
        {"target": [0, 0, 1, 1, 0, np.nan]},
        {"cells": [np.inf, 0] * 6},
        {"compression": zipfile.ZIP_DEFLATED},
    ],
)
def test_load_rejects_inconsistent_file(model_path, corruption):
    rewrite_archive(model_path, **corruption)
    with pytest.raises(ValueError, match="damaged"):
        load(model_path)


def test_load_rejects_truncation_and_harmful_bit_flips(model_path):
    content, expected = model_path.read_bytes(), load(model_path).predict_proba(FRAME)
    rng = np.random.default_rng(0)
    for offset in rng.integers(len(content), size=150):
        model_path.write_bytes(content[:offset])
        with pytest.raises(ValueError, match="damaged"):
            load(model_path)
        model_path.write_bytes(
            content[:offset] + bytes([content[offset] ^ 1 << rng.integers(8)]) + content[offset + 1 :]
        )
        try:
            loaded = load(model_path)
        except ValueError as error:
            assert "damaged" in str(error)
        else:
            assert_array_equal(loaded.predict_proba(FRAME), expected)
