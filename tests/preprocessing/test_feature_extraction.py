"""Term counts, feature weights and linear fits, each compared with a reference implementation."""

import subprocess
import sys
from collections import Counter

import numpy as np
import pytest
import scipy.sparse
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.linear_model import Ridge

from nearkin.metric_learning import LearningSettings
from nearkin.preprocessing.feature_extraction import linalg
from nearkin.preprocessing.feature_extraction import text as text_module
from nearkin.preprocessing.feature_extraction.projection import CountSketch, TrainingExamples
from nearkin.preprocessing.feature_extraction.text import FeatureWeights, count_terms
from nearkin.preprocessing.target import Target

TEXTS = ["the cat sat on the mat", "", "a", "the cat , the cat !", "tac", "猫 在 垫 子 上", "no mat " * 60 + "cat"]


def count_reference_terms(text):
    words, prefix = text.split(), f" {text} ".replace("  ", " ")[: text_module.NGRAM_PREFIX_LENGTH]
    word_ngrams = Counter(tuple(words[i : i + n]) for n in (1, 2) for i in range(len(words) - n + 1))
    character_ngrams = Counter(prefix[i : i + n] for n in text_module.NGRAM_LENGTHS for i in range(len(prefix) - n + 1))
    return {term: 1 + np.log(count) for term, count in (word_ngrams + character_ngrams).items()}


@pytest.mark.parametrize("batch_characters", [5, 1000])
def test_count_terms_matches_inner_products_of_unhashed_terms(batch_characters, monkeypatch):
    monkeypatch.setattr(text_module, "BATCH_CHARACTERS", batch_characters)
    matrix, reference = count_terms(TEXTS), [*map(count_reference_terms, TEXTS)]
    expected = [[sum(a[term] * b.get(term, 0) for term in a) for b in reference] for a in reference]
    assert_allclose((matrix @ matrix.T).toarray(), expected, rtol=1e-5)


@pytest.mark.parametrize("pair", [("José  Núñez", "jose nunez"), ("猫在垫子上", "猫 在 垫 子 上"), ("ＯＫ！", "ok !")])
def test_count_terms_ignores_case_accents_character_width_and_spacing(pair):
    matrix = count_terms(pair)
    assert matrix.nnz > 0
    assert (matrix[[0]] != matrix[[1]]).nnz == 0


def test_count_terms_is_deterministic_across_processes():
    code = "from nearkin.preprocessing.feature_extraction.text import *; print(count_terms(['a 猫']).indices.tolist())"
    stdout = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout
    assert stdout.strip() == str(count_terms(["a 猫"]).indices.tolist())


def test_count_sketch_preserves_cosines():
    matrix = count_terms([text for text in TEXTS if text])
    weights = FeatureWeights.fit_tf_idf(matrix, 0.5)
    points, exact = (
        CountSketch(weights=weights, bucket_count=256).transform(matrix, np.zeros(6), 2),
        weights.transform(matrix),
    )
    assert_allclose((exact @ exact.T).diagonal(), 1, rtol=1e-5)
    assert_allclose(points @ points.T, (exact @ exact.T).toarray(), atol=0.25)


def make_regression_problem():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(90, 6)) * [5, 4, 3, 0.3, 0.2, 0.1] + 2
    return X, scipy.sparse.csr_array(X.astype(np.float32)), X[:, :3] @ rng.normal(size=(3, 2)), rng


def test_cross_fit_ridge_matches_scikit_learn_on_each_fold(monkeypatch):
    errors = iter(0.5 ** np.arange(99))
    monkeypatch.setattr(linalg, "_sum_squared_errors", lambda *_: next(errors))  # This disables early stopping.
    monkeypatch.setattr(linalg, "MAX_ITERATIONS", 8)
    X, matrix, y, rng = make_regression_problem()
    X, y, folds, weights = X - X.mean(axis=0), y - y.mean(axis=0), np.arange(90) % 3, rng.uniform(0.5, 2, 90)
    result = linalg.cross_fit_ridge(matrix, y.astype(np.float32), weights, folds, np.inf, 1)
    ridge, coefficients = Ridge(linalg.RIDGE_PENALTY * X.var(axis=0).sum(), fit_intercept=False), []
    for fold in range(3):
        coefficients.append(ridge.fit(X[folds != fold], y[folds != fold], weights[folds != fold]).coef_.T)
        assert_allclose(result.out_of_fold_scores[folds == fold], ridge.predict(X[folds == fold]), atol=0.01)
    assert_allclose(result.coefficients, np.mean(coefficients, axis=0), atol=0.01)


def test_compute_principal_axes_matches_exact_svd():
    X, matrix, _, rng = make_regression_problem()
    expected = np.linalg.svd(X - X.mean(axis=0), full_matrices=False)[2][:3]
    assert_allclose(np.abs(expected @ linalg.compute_principal_axes(matrix, 3, rng)), np.eye(3), atol=0.01)


def test_training_examples_keep_equal_keys_and_groups_in_one_fold():
    rows = np.arange(12)
    splits = [(np.flatnonzero(rows % 3 != group), np.flatnonzero(rows % 3 == group)) for group in range(3)]
    split_ids = LearningSettings(True, splits, 0, np.inf).get_test_fold_ids(rows)
    keys = np.array([0.0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 9, 0])
    examples = TrainingExamples.from_rows(keys, Target(rows * 1.0), split_ids, np.random.default_rng(0))
    assert_array_equal(examples.folds, np.arange(10) % 3)
    assert_allclose(examples.outputs[[0, 9], 0] * 11, [0, 4], atol=1e-6)
    assert LearningSettings(True, [], 0, np.inf).get_test_fold_ids(rows) is None
