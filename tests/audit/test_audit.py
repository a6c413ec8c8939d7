import numpy as np
import polars as pl
import pytest

from nearkin import AutoKNNClassifier, AutoKNNRegressor, read_table


def test_audit_ranks_flipped_pendigits_labels_first(data):
    table, rng = read_table(data / "tables/pendigits.csv.gz")[:4000], np.random.default_rng(1)
    y, flipped = table[:, -1].to_numpy().copy(), rng.choice(4000, 200, replace=False)
    y[flipped] = (y[flipped] + rng.integers(1, 10, 200)) % 10
    for model in AutoKNNClassifier(), AutoKNNClassifier(plain=True, k=1):
        assert np.isin(model.fit(table[:, :-1], y).audit()["row"][:200], flipped).mean() >= 0.9


def test_audit_finds_target_error_outlier_and_conflict():
    X = np.random.default_rng(0).normal(size=(300, 3))
    y = X.sum(axis=1)
    X[20], y[20], X[[30, 31], 2], y[10] = X[21], y[21] + 0.01, 50, 400
    result = AutoKNNRegressor().fit(X, y).audit()
    assert result["row"][0] == 10
    assert result["suspicion"].is_sorted(descending=True)
    assert len(result) == 300
    assert sorted(result.drop_nulls("conflicts_with")["row", "conflicts_with"].rows()) == [(20, 21), (21, 20)]
    assert {30, 31} <= set(result.filter("outlier")["row"])
    assert result["outlier"].sum() < 5
    assert result["leak"].null_count() == 300


@pytest.mark.parametrize(
    "make_leak",
    [
        lambda y, rng: np.where(y, "refunded", "kept"),
        lambda y, rng: np.where(y, np.nan, rng.random(len(y))),
        lambda y, rng: y + rng.random(len(y)) / 2,
    ],
)
def test_audit_reports_column_that_leaks_class(make_leak, caplog):
    rng = np.random.default_rng(0)
    a = rng.normal(size=200)
    y = a + rng.normal(size=200) > 0
    result = AutoKNNClassifier().fit(pl.DataFrame({"a": a, "late": make_leak(y, rng)}), y).audit()
    assert result["leak"][0] == "late"
    assert "gives target away: late" in caplog.text


def test_audit_reports_transformed_target_but_not_duplicates_as_leak():
    X = np.repeat(np.random.default_rng(0).normal(size=(100, 3)), 3, axis=0)
    assert AutoKNNRegressor().fit(X, X.sum(axis=1)).audit()["leak"][0] is None
    assert AutoKNNRegressor().fit(X, np.exp(3 * X[:, 1])).audit()["leak"][0] == "column 2"


def test_audit_finds_leak_with_few_distinct_rows_or_missing_values():
    rng = np.random.default_rng(0)
    y, other = rng.integers(2, size=(2, 300))
    for leak in y, np.where(rng.random(300) < 0.1, np.nan, y):
        assert AutoKNNClassifier().fit(np.column_stack([other, leak]), y).audit()["leak"][0] == "column 2"


def test_extreme_target_neither_flags_neighbors_nor_masks_smaller_error():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(400, 3))
    y = 3 * X[:, 0] + 0.3 * rng.normal(size=400)
    y[7], y[9] = 1e4, y[9] + 8
    result = AutoKNNRegressor().fit(X, y).audit()
    assert result["row"][:2].to_list() == [7, 9]
    assert result["suspicion"][2] < 0.9


def test_audit_flags_misspelled_class_but_not_unpredictable_rare_class():
    rng = np.random.default_rng(0)
    y = np.where(rng.random(400) < 0.05, "rare", "usual")
    y[3] = "usal"
    result = AutoKNNClassifier().fit(rng.normal(size=(400, 3)), y).audit()
    assert result.filter(pl.col("suspicion") > 0.9)["row"].to_list() == [3]
