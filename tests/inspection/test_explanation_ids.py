import numpy as np
import pandas as pd
import polars as pl
import pytest
from numpy.testing import assert_array_equal

from nearkin import AutoKNNRegressor, load

X = pd.DataFrame({"x": np.random.default_rng(0).permutation(30) * 1.5})
ROW_IDS = [f"C-{n:03}" for n in range(30)]


def make_regressor(**options):
    return AutoKNNRegressor(plain=True, k=3, metric="euclidean", scale="none", weights="uniform", **options)


def save_and_load(model, tmp_path):
    model.save(tmp_path / "m")
    return load(tmp_path / "m")


@pytest.mark.parametrize(
    "index",
    [
        range(30),
        range(29, -1, -1),
        ROW_IDS,
        np.arange(30) / 4,
        np.arange(30, dtype=np.uint64) + np.uint64(2**63),
        pd.date_range("2024-01-01", periods=30, freq="7h"),
        pd.timedelta_range("1h", periods=30, freq="h"),
        pd.MultiIndex.from_product([[*"abc"], range(10)]),
    ],
)
def test_ids_index_the_pandas_training_frame(index, tmp_path):
    frame, y = X.set_axis(index), X.x.where(X.index != 4)
    for model in (
        make_regressor().fit(frame, y),
        make_regressor().fit(frame[:20], y[:20]).partial_fit(frame[20:], y[20:]),
    ):
        for explanation in save_and_load(model.remove(rows=[7]), tmp_path).explain(X):
            assert_array_equal(frame.loc[explanation.ids].x, explanation.targets)
        assert len(model.audit()) == 28 and str(explanation)


@pytest.mark.parametrize("frame_type", [pd.DataFrame, pl.DataFrame])
def test_id_column_labels_rows_without_changing_predictions(frame_type, tmp_path):
    frame = frame_type({"row_number": range(30), "order_id": ROW_IDS, "x": X.x.to_numpy()})
    model = make_regressor().fit(frame[:20], X.x[:20]).partial_fit(frame[20:], X.x[20:])
    assert_array_equal(model.predict(X), make_regressor().fit(X, X.x).predict(X))
    for explanation in model.explain(X):
        assert (
            explanation.ids.tolist()
            == explanation.frame()["id"].to_list()
            == [ROW_IDS[row] for row in explanation.rows]
        )
        assert explanation.ids[0] in str(explanation)
    assert [
        row_id for _, row_id in sorted(zip(*(model.audit()[name] for name in ("row", "id")), strict=True))
    ] == ROW_IDS
    model.remove([3, 25]).save(tmp_path / "m")
    assert [row_id for row_id in ROW_IDS if row_id.encode() not in (tmp_path / "m").read_bytes()] == ["C-003", "C-025"]
    (explanation,) = model.partial_fit(pd.DataFrame({"x": [99.0]}), [99]).explain([[99]])
    assert explanation.ids[0] is None and "row 30" in str(explanation)


@pytest.mark.parametrize("index", [ROW_IDS, range(29, -1, -1), pd.MultiIndex.from_product([[*"abc"], range(10)])])
def test_remove_rejects_ids_passed_as_row_numbers(index):
    model = make_regressor().fit(frame := X.set_axis(index), X.x)
    (explanation,) = model.explain(X[:1])
    for ids in explanation.ids, explanation.ids[:1], explanation.frame()["id"], frame.index[:2]:
        with pytest.raises(ValueError, match=r"remove\(ids="):
            model.remove(ids)
    model.remove(ids=explanation.ids[1:]).remove(ids=frame.index[0])
    assert set(model.audit()["row"]) == set(range(30)) - set(explanation.rows)
    with pytest.raises(ValueError, match="No training row has the ID"):
        model.remove(ids=explanation.ids[:1])


def test_remove_by_duplicate_id_removes_all_matching_rows():
    model = make_regressor().fit(X.set_axis(np.arange(30) % 10 + 1), X.x).remove(20)
    assert set(model.remove(rows=[2]).remove(ids="5").audit()["row"]) == set(range(30)) - {20, 2, 4, 14, 24}
    with pytest.raises(TypeError, match="either"):
        model.remove([0], ids=[1])


def test_named_index_takes_precedence_over_id_column():
    frame = X.assign(order_id=range(500, 530), customer=ROW_IDS)
    assert make_regressor().fit(frame.set_index("customer"), X.x).explain(X[:1])[0].ids[0] == "C-000"
    assert make_regressor().fit(frame.drop(columns="customer")[::-1], X.x).explain(X[:1])[0].ids[0] == 500


@pytest.mark.parametrize(("name", "ignore"), [("id", "id"), ("customer", None), ("手机号", None)])
def test_save_omits_ignored_and_private_columns(name, ignore, tmp_path):
    make_regressor(ignore=ignore).fit(X.assign(**{name: ROW_IDS}), X.x).save(tmp_path / "m")
    assert b"C-0" not in (tmp_path / "m").read_bytes()


def test_ids_are_none_for_rows_added_before_a_named_index():
    new_frame = pd.DataFrame({"x": [99.0]}, pd.Index([3], name="customer"))
    (explanation,) = make_regressor().fit(X, X.x).partial_fit(new_frame, [99]).explain(new_frame)
    assert explanation.ids.tolist() == [3, None, None] and str(explanation).count("customer") == 1


def test_partial_fit_preserves_large_integer_id_in_a_list_of_rows():
    model = make_regressor().fit(X.assign(id=X.index + 2**60), X.x).partial_fit([[99.5, 2**60 + 77]], [99])
    assert model.explain([[99]])[0].ids[0] == 2**60 + 77
