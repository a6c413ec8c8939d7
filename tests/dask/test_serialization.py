import json
import os
import shutil
import stat
from pathlib import Path

import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import nearkin.dask
from nearkin.dask import AutoKNNClassifier, AutoKNNRegressor, serialization

FIXTURE_DIRECTORY = Path(__file__).parent / "saved"
PLAIN_OPTIONS = {"plain": True, "k": 5, "metric": "euclidean", "scale": "standard", "weights": "distance"}
QUERIES = pd.DataFrame({"a": [0.3, -1, None, 2], "kind": ["x", "rare", "y", "new"]})


def make_frame(row_count=60):
    rng = np.random.default_rng(0)
    frame = pd.DataFrame({"a": rng.normal(size=row_count), "kind": rng.choice([*"xyz"], row_count)})
    frame["y"], frame["w"] = np.where(frame["a"] > 0.4, "high", "low"), rng.integers(4, size=row_count)
    frame.loc[row_count - 1] = [None, "rare", "odd", 2]
    return frame.set_axis(pd.Index([f"C{number:03}" for number in range(row_count)], name="customer"))


def fit_classifier(**options):
    model = AutoKNNClassifier(sample_rows=25, class_weight="balanced", **PLAIN_OPTIONS | options)
    return model.fit(dd.from_pandas(make_frame(), npartitions=3), "y", "w")


def read_files(directory):
    return {path.name: path.read_bytes() for path in directory.iterdir()}


@pytest.mark.parametrize("estimator_class", [AutoKNNClassifier, AutoKNNRegressor])
def test_loaded_ensemble_predicts_identically_without_source(tmp_path, estimator_class):
    frame = (
        make_frame(240)
        if estimator_class is AutoKNNClassifier
        else make_frame(240).assign(y=lambda rows: rows["a"].fillna(0) ** 2)
    )
    dd.from_pandas(frame, npartitions=3).to_parquet(tmp_path / "rows")
    model = estimator_class(sample_rows=110, k=[3, 9]).fit(dd.read_parquet(tmp_path / "rows"), "y", "w")
    model.save(tmp_path / "model")
    shutil.rmtree(tmp_path / "rows")
    loaded = nearkin.dask.load((tmp_path / "model").rename(tmp_path / "moved"))
    method = "predict" if estimator_class is AutoKNNRegressor else "predict_proba"
    assert type(loaded) is estimator_class
    assert loaded.n_samples_fit_ == model.n_samples_fit_
    assert_array_equal(getattr(loaded, method)(QUERIES), getattr(model, method)(QUERIES))
    assert [*map(repr, loaded.explain(QUERIES))] == [*map(repr, model.explain(QUERIES))]


def test_model_round_trips_between_local_scheduler_and_cluster(tmp_path, request):
    (model := fit_classifier()).save(tmp_path / "first")
    expected, ids = model.predict_proba(QUERIES), model.explain(QUERIES)[0].ids
    request.getfixturevalue("client")
    loaded = nearkin.dask.load(tmp_path / "first")
    assert_array_equal(loaded.predict_proba(QUERIES), expected)
    assert_array_equal(loaded.explain(QUERIES)[0].ids, ids)
    loaded.save(tmp_path / "second")
    assert read_files(tmp_path / "second") == read_files(tmp_path / "first")


def test_save_replaces_only_previous_model(tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    fit_classifier().save(tmp_path)
    (other := AutoKNNRegressor(**PLAIN_OPTIONS).fit(dd.from_pandas(make_frame(), npartitions=2), "w")).save(tmp_path)
    assert len(read_files(tmp_path)) == 5
    assert read_files(tmp_path)["notes.txt"] == b"mine"
    assert_array_equal(nearkin.dask.load(tmp_path).predict(make_frame()), other.predict(make_frame()))


@pytest.mark.skipif(os.name != "posix", reason="needs POSIX permissions")
@pytest.mark.parametrize("partition_count", [2, 3, 5])
def test_saving_again_keeps_permissions_of_shards(tmp_path, partition_count):
    fit_classifier().save(tmp_path)
    owner = (1234, 4321) if os.geteuid() == 0 else (os.geteuid(), os.getegid())
    for path in tmp_path.glob("*.zip"):
        os.chown(path, *owner)
        path.chmod(0o600)
    AutoKNNClassifier(**PLAIN_OPTIONS).fit(dd.from_pandas(make_frame(), npartitions=partition_count), "y", "w").save(
        tmp_path
    )
    statuses = [path.stat() for path in tmp_path.glob("*.zip")]
    assert {(status.st_uid, status.st_gid, stat.S_IMODE(status.st_mode)) for status in statuses} == {(*owner, 0o600)}


@pytest.mark.skipif(os.name != "posix", reason="needs POSIX permissions")
def test_new_shards_get_most_restrictive_permissions_of_old_files(tmp_path):
    fit_classifier().save(tmp_path)
    max(tmp_path.glob("*.zip")).chmod(0o600)
    AutoKNNRegressor(**PLAIN_OPTIONS).fit(dd.from_pandas(make_frame(), npartitions=2), "w").save(tmp_path)
    assert {stat.S_IMODE(path.stat().st_mode) for path in tmp_path.glob("*.zip")} == {0o600}


def test_save_does_not_replace_foreign_contents_json(tmp_path):
    (tmp_path / "contents.json").write_text("[1]")
    with pytest.raises(ValueError, match="another directory"):
        fit_classifier().save(tmp_path)
    assert read_files(tmp_path) == {"contents.json": b"[1]"}


@pytest.mark.parametrize("function_name", ["_stage_shard", "open_atomic"])
def test_failed_save_keeps_previous_model(tmp_path, monkeypatch, function_name):
    (old := fit_classifier()).save(tmp_path)
    before = read_files(tmp_path)
    monkeypatch.setattr(serialization, function_name, lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        fit_classifier(k=2).save(tmp_path)
    assert read_files(tmp_path) == before
    assert_array_equal(nearkin.dask.load(tmp_path).predict_proba(QUERIES), old.predict_proba(QUERIES))


def test_load_rejects_corrupt_or_missing_file(tmp_path):
    fit_classifier().save(tmp_path)
    for name, original in read_files(tmp_path).items():
        for damaged in original[:-9], original.replace(b"rare", b"bare") + b" " * name.endswith("zip"):
            (tmp_path / name).write_bytes(damaged)
            with pytest.raises(ValueError, match="damaged"):
                nearkin.dask.load(tmp_path)
        (tmp_path / name).unlink()
        with pytest.raises(ValueError, match=r"is missing|not the directory"):
            nearkin.dask.load(tmp_path)
        (tmp_path / name).write_bytes(original)


def test_load_rejects_newer_or_invalid_manifest(tmp_path):
    fit_classifier().save(tmp_path)
    manifest = json.loads((path := tmp_path / "contents.json").read_text())
    path.write_text(json.dumps(manifest | {"version": 2}))
    with pytest.raises(ValueError, match="Upgrade nearkin"):
        nearkin.dask.load(tmp_path)
    for change in {"shards": ["../rows.zip"]}, {"shards": []}, {"categories": []}, {"class_factors": [["low", -1]]}:
        model = manifest["model"] | change
        path.write_text(json.dumps(manifest | {"model": model, "checksum": serialization._compute_checksum(model)}))
        with pytest.raises(ValueError, match="damaged"):
            nearkin.dask.load(tmp_path)
    with pytest.raises(ValueError, match="must be a directory"):
        fit_classifier().save(path)


def test_format_1_directory_reproduces_recorded_predictions():
    """Until the model file's format 2 is released, running this file regenerates the fixture."""
    loaded, expected = (
        nearkin.dask.load(FIXTURE_DIRECTORY / "format-1"),
        json.loads((FIXTURE_DIRECTORY / "format-1.json").read_text()),
    )
    assert_allclose(loaded.predict_proba(QUERIES), expected["probabilities"], atol=1e-12)
    assert loaded.explain(QUERIES)[0].ids.tolist() == expected["ids"]


if __name__ == "__main__":
    shutil.rmtree(FIXTURE_DIRECTORY, ignore_errors=True)
    FIXTURE_DIRECTORY.mkdir()
    (model := fit_classifier()).save(FIXTURE_DIRECTORY / "format-1")
    outputs = {"probabilities": model.predict_proba(QUERIES).tolist(), "ids": model.explain(QUERIES)[0].ids.tolist()}
    (FIXTURE_DIRECTORY / "format-1.json").write_text(json.dumps(outputs) + "\n")
