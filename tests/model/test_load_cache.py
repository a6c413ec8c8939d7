import gc
import pickle
import weakref
import zipfile

import numpy as np
import polars as pl
import pytest
from numpy.testing import assert_array_equal

from nearkin import AutoKNNRegressor, load
from nearkin.inspection import novelty
from nearkin.model.serialization import write
from nearkin.preprocessing.encoder import Encoder

FIXED_OPTIONS = {"plain": True, "k": 3, "weights": "uniform", "metric": "manhattan", "scale": "quantile"}


@pytest.fixture(autouse=True)
def force_load_cache(monkeypatch):
    monkeypatch.setattr(novelty, "MIN_SAVED_REFERENCE_ROWS", 0)
    monkeypatch.setattr(write, "MIN_CHECKSUM_BYTES", 0)
    monkeypatch.setattr(novelty, "SCREEN_ROWS", 10)


def make_table(row_count, seed):
    rng = np.random.default_rng(seed)
    size = rng.normal(size=row_count)
    frame = pl.DataFrame(
        {
            "size": size,
            "correlated": size + 0.01 * rng.normal(size=row_count),
            "nullable": np.where(rng.random(row_count) < 0.1, np.nan, size**2),
            "kind": rng.choice(["a", "b"], row_count),
            "day": np.datetime64("2020-01-01") + np.arange(row_count),
            "vector": np.outer(size, [1, 2, 3]),
        }
    )
    return frame, size + np.arange(row_count) / 50


@pytest.mark.parametrize("options", [FIXED_OPTIONS, {"k": 5, "cv": 2}])
def test_load_cache_preserves_predictions_and_novelty(tmp_path, monkeypatch, options):
    (X, y), (new_X, new_y), path = make_table(151, 0), make_table(200, 1), tmp_path / "m"
    queries = new_X.with_columns(pl.col("correlated") + np.random.default_rng(0).choice([0, 0.5, 1, 3, 50], 200))[::7]
    model = AutoKNNRegressor(**options).fit(X, y)
    model.save(path)
    batch_sizes, encode = [], Encoder.encode
    monkeypatch.setattr(Encoder, "encode", lambda self, rows: batch_sizes.append(len(rows)) or encode(self, rows))
    loaded = load(path)
    assert not batch_sizes
    assert_array_equal(loaded.predict(X[5:6]), model.predict(X[5:6]))
    assert_array_equal(loaded.predict(queries), model.predict(queries))
    assert_array_equal(pickle.loads(pickle.dumps(loaded)).predict(queries), model.predict(queries))

    query_dataset, cold_model = model._read_checked_queries(queries), load(path).model_
    is_novel = novelty.score_novelty(model.model_, query_dataset).far
    assert 0 < is_novel.sum() < len(is_novel)
    assert_array_equal(novelty.compute_far_mask(cold_model, query_dataset), is_novel)
    assert "indexes" not in vars(novelty._get_reference_set(cold_model))
    assert [
        novelty.compute_far_mask(cold_model, query_dataset.take([index]))[0] for index in range(len(is_novel))
    ] == is_novel.tolist()

    reloaded, (expected,) = load(path), model.explain(queries[:1])
    (actual,) = reloaded.explain(queries[:1])
    assert (actual.far, actual.remoteness) == (expected.far, pytest.approx(expected.remoteness))
    assert "indexes" not in vars(novelty._get_reference_set(reloaded.model_))

    loaded.save(tmp_path / "resaved")
    assert_array_equal(load(tmp_path / "resaved").predict(queries), model.predict(queries))
    for estimator in model, loaded:
        estimator.partial_fit(new_X[:20], new_y[:20]).remove([0, 1])
    assert_array_equal(loaded.predict(queries), model.predict(queries))


def test_remove_releases_loaded_points_and_novelty_reference(tmp_path):
    AutoKNNRegressor(**FIXED_OPTIONS).fit(*make_table(50, 0)).save(tmp_path / "m")
    loaded = load(tmp_path / "m")
    points = weakref.ref(loaded.model_.members[0].precomputed_points)
    ranges = weakref.ref(loaded.model_.novelty_reference.ranges)
    loaded.remove(3)
    gc.collect()
    assert points() is None
    assert ranges() is None


@pytest.mark.parametrize(
    "update_rows",
    [
        lambda model: model.partial_fit(*make_table(80, 1)),
        lambda model: model.remove(range(30, 50)),
        lambda model: model.partial_fit(*make_table(80, 1)).remove(range(60, 130)),
    ],
    ids=["add", "remove_fitted_rows", "remove_added_rows"],
)
def test_row_updates_invalidate_load_cache_and_model_cache(tmp_path, update_rows):
    fitted, queries = AutoKNNRegressor(**FIXED_OPTIONS).fit(*make_table(50, 0)), make_table(20, 2)[0]
    fitted.save(tmp_path / "m")
    actual, expected = load(tmp_path / "m"), pickle.loads(pickle.dumps(fitted))  # A pickle has an empty cache.
    actual.predict_interval(queries, 0.5)
    novelty.score_novelty(actual.model_, actual._read_checked_queries(queries))
    assert actual.model_.cache
    assert not expected.model_.cache

    for estimator in actual, expected:
        update_rows(estimator)
    assert_array_equal(actual.predict_interval(queries, 0.5), expected.predict_interval(queries, 0.5))
    assert_array_equal(
        *(novelty.build_novelty_reference(estimator.model_).quantiles for estimator in (actual, expected))
    )


def test_load_rejects_checksum_mismatch_in_any_array(tmp_path):
    AutoKNNRegressor(**FIXED_OPTIONS).fit(*make_table(51, 0)).save(path := tmp_path / "m")
    content = path.read_bytes()
    with zipfile.ZipFile(path) as archive:
        arrays = [entry for entry in archive.infolist()[1:] if entry.file_size]
    assert "points/0.f64" in [entry.filename for entry in arrays]
    for entry in arrays:
        for index in 0, entry.file_size - 1:
            corrupted = bytearray(content)
            corrupted[entry.header_offset + 30 + len(entry.filename) + index] ^= 1
            (tmp_path / "corrupted").write_bytes(corrupted)
            with pytest.raises(ValueError, match="fails its checksum"):
                load(tmp_path / "corrupted")
