"""Text, embedding and sparse columns, from `fit` to the saved file."""

import pickle
import zipfile

import numpy as np
import pandas as pd
import polars as pl
import pytest
import scipy.sparse
from numpy.testing import assert_allclose, assert_array_equal

from nearkin import AutoKNNClassifier, AutoKNNRegressor, load
from nearkin.preprocessing.dataframes import read_training_dataset
from nearkin.report import plot_regions, write_report

FAST_PARAMS = {"metric": "manhattan", "k": [5, 20], "weights": "exponential"}


def make_words(word_count, rng):
    return ["".join(rng.choice([*"abcdefghijklmnopqrstuvwxyz"], 6)) for _ in range(word_count)]


def make_reviews(
    row_count, seed=0, sentiment_words=("awful nasty poor", "great lovely tasty"), fillers=None, separator=" "
):
    rng = np.random.default_rng(seed)
    fillers, y = fillers or make_words(150, np.random.default_rng(9)), rng.integers(2, size=row_count)
    texts = [[*rng.choice(fillers, 8), rng.choice(sentiment_words[label].split())] for label in y]
    return [separator.join(rng.permutation(text)) for text in texts], y


def make_table(kind, row_count, seed=0):
    rng = np.random.default_rng(seed)
    if kind == "text":
        texts, y = make_reviews(row_count, seed)
        return pd.DataFrame({"review": [None, *texts[1:]], "size": rng.normal(size=row_count)}), y
    y = rng.integers(2, size=row_count)
    if kind == "embedding":
        vectors = rng.normal(size=(row_count, 40)) + y[:, None] + 30
        return pd.DataFrame({"vector": [None, *vectors[1:]], "size": rng.normal(size=row_count)}), y
    features = (
        np.column_stack([rng.integers(6, 300, (row_count, 5)), 3 * y + rng.integers(3, size=row_count)]) * 7_000_001
    )
    rows = np.repeat(np.arange(row_count), 6)
    return scipy.sparse.csr_array((rows > 0, (rows, features.ravel())), (row_count, 2_100_000_000), np.int64), y


@pytest.fixture(scope="module", params=["text", "embedding", "sparse"])
def fitted_case(request):
    X, y = make_table(request.param, 200)
    return AutoKNNClassifier(**FAST_PARAMS).fit(X, y), X, *make_table(request.param, 60, seed=1)


def test_classifier_is_accurate_on_feature_columns(fitted_case):
    model, X, queries, y_true = fitted_case
    assert model.score(queries, y_true) > 0.9
    assert model.expected_error_ < 0.15
    assert model.n_features_in_ == X.shape[1]
    assert next(iter(model.column_importances_)) != "size"


def test_predictions_match_across_batching_saving_and_explain(fitted_case, tmp_path):
    model, X, queries, _ = fitted_case
    model.save(tmp_path / "m")
    for rows in queries, X[:20]:
        batch_outputs = model.predict_proba(rows)
        assert_array_equal(
            np.vstack([model.predict_proba(rows[index : index + 1]) for index in range(6)]), batch_outputs[:6]
        )
        assert_array_equal(load(tmp_path / "m").predict_proba(rows), batch_outputs)
    explanation = model.explain(queries)[3]
    assert explanation.weights @ explanation.targets == pytest.approx(explanation.probabilities[1])
    assert max(map(len, repr(explanation).splitlines())) <= 120
    load(tmp_path / "m").save(tmp_path / "again")
    assert (tmp_path / "again").read_bytes() == (tmp_path / "m").read_bytes()


def test_partial_fit_and_remove_support_feature_columns(fitted_case, tmp_path):
    model, _, queries, y_true = fitted_case
    updated = pickle.loads(pickle.dumps(model)).partial_fit(queries[:30], y_true[:30])
    assert 205 in updated.explain(queries[5:6])[0].rows
    updated.remove(range(100)).partial_fit(queries[30:40], y_true[30:40]).save(tmp_path / "m")
    assert_array_equal(load(tmp_path / "m").predict_proba(queries), updated.predict_proba(queries))
    assert updated.score(queries[40:], y_true[40:]) >= 0.85


def test_audit_and_report_support_feature_columns(fitted_case, tmp_path):
    assert len(fitted_case[0].audit()) == 200
    write_report(fitted_case[0], tmp_path / "report.html")
    with pytest.raises(ValueError, match="no axis"):
        plot_regions(fitted_case[0], [0])


def test_load_rejects_corrupt_array(fitted_case, tmp_path):
    fitted_case[0].save(tmp_path / "m")
    with zipfile.ZipFile(tmp_path / "m") as archive:
        entries = {name: archive.read(name) for name in archive.namelist()}
    for corrupt_entry in (name for name in entries if name.startswith("arrays/") and entries[name]):
        with zipfile.ZipFile(tmp_path / "bad", "w") as archive:
            for name, content in entries.items():
                archive.writestr(name, b"\xff" * len(content) if name == corrupt_entry else content)
        with pytest.raises(ValueError, match="damaged"):
            load(tmp_path / "bad")


def test_saved_file_does_not_depend_on_n_jobs(tmp_path):
    for n_jobs in 1, 2:
        AutoKNNClassifier(n_jobs=n_jobs, **FAST_PARAMS).fit(*make_table("text", 100)).save(tmp_path / str(n_jobs))
    assert (tmp_path / "1").read_bytes() == (tmp_path / "2").read_bytes()


@pytest.mark.parametrize("time", [None, "day"])
def test_remove_erases_text_from_file_and_pickle(time, tmp_path):
    texts, y = make_reviews(100)
    texts[7] += " secret"
    frame = pl.DataFrame({"review": texts, "day": np.datetime64("2024-01-01") + np.arange(100)})
    model = AutoKNNClassifier(time=time, **FAST_PARAMS).fit(frame, y)
    new_rows = frame[:2].with_columns(review=pl.Series(["a secret with no target", "great"]))
    model.partial_fit(new_rows, [None, 1]).remove(7).save(tmp_path / "m")
    for content in (tmp_path / "m").read_bytes(), pickle.dumps(model):
        assert b"secret" not in content
        assert texts[8].encode() in content


def test_classifier_is_accurate_on_chinese_text():
    options = {
        "sentiment_words": ("难吃 失望 太差", "好吃 满意 推荐"),
        "fillers": [*map(chr, range(0x5000, 0x5080))],
        "separator": "",
    }
    (texts, y), (queries, y_true) = make_reviews(150, **options), make_reviews(50, 1, **options)
    assert (
        AutoKNNClassifier(**FAST_PARAMS).fit(pl.DataFrame({"评论": texts}), y).score([[q] for q in queries], y_true)
        > 0.9
    )


def test_text_column_matches_misspelled_names():
    rng = np.random.default_rng(0)
    names = [
        f"{first} {last}".title() for first, last in zip(make_words(20, rng) * 10, make_words(200, rng), strict=True)
    ]
    frame = pl.DataFrame({"name": names, "size": [1, 2] * 100})
    model = AutoKNNRegressor(plain=True, k=1, text="name", scale="minmax").fit(frame, range(200))
    misspelled = frame.with_columns(name=pl.Series([(name[:9] + name[10:]).upper() for name in names]))
    assert np.mean(model.predict(misspelled) == range(200)) > 0.95


@pytest.mark.parametrize("sampling", ["distinct", "duplicated", "groups"])
def test_expected_error_is_chance_on_random_labels(sampling):
    rng, texts, groups = np.random.default_rng(1), make_reviews(400)[0], None
    y = rng.integers(2, size=400)
    if sampling == "duplicated":
        texts, y = texts[:200] * 2, np.tile(y[:200], 2)
    if sampling == "groups":  # Each author has a signature word, and one target.
        groups, signature_words = np.arange(400) // 4, make_words(100, rng)
        texts, y = [f"{text} {signature_words[author]}" for text, author in zip(texts, groups, strict=True)], y[groups]
    assert (
        AutoKNNClassifier(**FAST_PARAMS).fit(pl.DataFrame({"review": texts}), y, groups=groups).expected_error_ > 0.41
    )


def test_redundant_text_column_does_not_dominate_distance():
    X, (texts, sentiments) = np.random.default_rng(1).uniform(-2, 2, (500, 3)), make_reviews(500)
    frame = pl.DataFrame(X).with_columns(mood=sentiments, review=pl.Series(texts))
    y = np.sin(2 * X[:, 0]) * X[:, 1] + sentiments
    without_text, with_text = (
        AutoKNNRegressor(ignore=ignored, **FAST_PARAMS).fit(frame, y) for ignored in ("review", None)
    )
    assert with_text.expected_error_ < 1.25 * without_text.expected_error_


def test_explanation_escapes_and_truncates_text():
    texts = ["[bold]good\x1b[2J\nline " + "very " * 100, "bad", "poor"]
    model = AutoKNNClassifier(plain=True, k=1, text=0, scale="none", metric="euclidean", weights="uniform")
    explanation = model.fit([[text] for text in texts], [1, 0, 0]).explain([["very good"]])[0]
    assert "this case  very good\n    row 0  [bold]good\\x1b[2J line very" in repr(explanation)
    assert "…" in repr(explanation)
    assert explanation.frame()["column 1"].to_list() == [texts[0].strip()]


PERSON_NAMES = [f"{a} {b}".title() for a, b in np.reshape(make_words(200, np.random.default_rng(0)), (100, 2))]


@pytest.mark.parametrize(
    ("name", "values", "kind"),
    [
        ("review", make_reviews(100)[0], "text"),
        ("review", make_reviews(70)[0] + make_reviews(70)[0], "text"),
        ("title", [f"The {person}" for person in PERSON_NAMES], "text"),
        ("标题", [f"第{n}个关于天气的故事" for n in range(100)], "text"),
        ("answer", make_reviews(5)[0] * 20, "category"),
        ("school", [f"{person} High School" for person in PERSON_NAMES] * 3, "category"),
        ("review", pl.Series(make_reviews(100)[0], dtype=pl.Categorical), "category"),
        ("customer", PERSON_NAMES, None),
        ("Name", [f"Mrs. Ann {person}" for person in PERSON_NAMES], None),
        ("姓名", [f"王小{chr(0x660E + n)}" for n in range(100)], None),
        ("link", [f"https://shop.example/the/item/{n}" for n in range(100)], None),
        ("vector", [[n / 2, 1.5] for n in range(100)], "embedding"),
        ("vector", pl.Series(np.eye(100)), "embedding"),
        ("tags", [[1] * (n % 3) for n in range(100)], None),
    ],
)
def test_training_dataset_infers_column_type(name, values, kind):
    dataset = read_training_dataset(pl.DataFrame({"x": np.arange(len(values)) / 2, name: values}))
    assert [column.kind for column in dataset.schema[1:]] == ([kind] if kind else [])


def test_sole_name_column_is_inferred_as_text():
    assert read_training_dataset(pl.DataFrame({"name": PERSON_NAMES})).schema[0].kind == "text"


def test_embeddings_match_across_dataframe_libraries():
    X, y = make_table("embedding", 60)
    lists = [value if value is None else value.tolist() for value in X["vector"]]
    model = AutoKNNClassifier(**FAST_PARAMS).fit(X, y)
    frame = pl.DataFrame({"vector": lists, "size": X["size"].to_numpy()})
    for equivalent in frame, frame.cast({"vector": pl.Array(pl.Float32, 40)}), X.assign(vector=lists):
        assert_array_equal(
            AutoKNNClassifier(**FAST_PARAMS).fit(equivalent, y).predict_proba(X), model.predict_proba(equivalent)
        )
    assert_array_equal(model.predict_proba([[None, X["size"][0]]]), model.predict_proba(X[:1]))


def test_plain_model_uses_raw_embedding_distances():
    rng = np.random.default_rng(0)
    vectors, queries = rng.normal(size=(50, 300)), rng.normal(size=(9, 300))
    model = AutoKNNRegressor(plain=True, k=1, metric="euclidean").fit(pl.DataFrame({"v": vectors}), range(50))
    nearest = np.linalg.norm(queries[:, None] - vectors, axis=2).argmin(axis=1)
    assert_allclose(model.predict(pl.DataFrame({"v": queries})), nearest)


def test_invalid_feature_columns_raise():
    X, y = make_table("embedding", 30)
    model = AutoKNNClassifier(plain=True, k=1).fit(X, y)
    for value, message in ([1, 2], "lists of 40"), ("good", "lists of 40"), ([np.inf] * 40, "inf in row 0"):
        with pytest.raises(ValueError, match=message):
            model.predict(pd.DataFrame({"vector": [value], "size": [0]}))
    with pytest.raises(TypeError, match="equally many numbers"):
        model.fit(pd.DataFrame({"vector": [[1, 2], [1]]}), [0, 1])
    with pytest.raises(ValueError, match="must hold text"):
        AutoKNNClassifier(text="vector").fit(X, y)
    with pytest.raises(ValueError, match="both text and categories"):
        AutoKNNClassifier(text="size", categorical=1).fit(X, y)
    with pytest.raises(ValueError, match="Slice X"):
        AutoKNNClassifier(ignore=0).fit(*make_table("sparse", 30))
    with pytest.raises(ValueError, match="nan in row 1"):
        model.fit(scipy.sparse.csr_array([[0, 1], [np.nan, 0]]), [0, 1])
