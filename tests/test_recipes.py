"""The code blocks of docs/recipes.md match each package's built-in neighbor search, and use nearkin's."""

import re
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import patch

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.cluster import DBSCAN
from sklearn.datasets import make_blobs
from sklearn.manifold import TSNE, trustworthiness
from sklearn.neighbors import KNeighborsClassifier
from threadpoolctl import threadpool_limits

from nearkin.estimators._base import NeighborsBase

PAGE = (Path(__file__).parents[1] / "docs" / "recipes.md").read_text("utf-8")
RECIPES = dict(re.findall(r"^## ([^\n]+).*?```python\n(.*?)```", PAGE, re.MULTILINE | re.DOTALL))

X, y = make_blobs([60, 30, 20], 12, random_state=0)
new_X = X[:20] + np.random.default_rng(0).normal(0, 8, (20, 12))


def run_recipe(title):
    namespace = {"X": X.copy(), "y": y, "new_X": new_X}
    exec(RECIPES[title], namespace)
    return SimpleNamespace(**namespace)


def run_recipe_with_corrupted_search(title):
    """Run the recipe with nearkin's input distorted. A result that does not change was not computed by nearkin."""
    validate_rows = NeighborsBase._validate_rows
    with patch.object(NeighborsBase, "_validate_rows", lambda *arguments: np.sin(100 * validate_rows(*arguments))):
        return run_recipe(title)


def test_every_recipe_has_a_test():
    assert list(RECIPES) == ["UMAP", "scanpy", "t-SNE", "DBSCAN", "SMOTE", "Classifying embeddings"]
    assert PAGE.count("```python") == len(RECIPES)


@pytest.mark.filterwarnings("ignore:precomputed_knn")
def test_umap_recipe_matches_builtin_graph():
    expected = pytest.importorskip("umap").UMAP(n_neighbors=15, transform_mode="graph").fit(X).graph_.toarray()
    result = run_recipe("UMAP")
    assert_allclose(result.mapper.graph_.toarray(), expected, atol=1e-3)
    assert trustworthiness(X, result.points) > 0.9
    assert not np.allclose(run_recipe_with_corrupted_search("UMAP").mapper.graph_.toarray(), expected, atol=0.5)


def test_scanpy_recipe_matches_builtin_connectivities():
    scanpy = pytest.importorskip("scanpy")
    adata = run_recipe("scanpy").cells
    expected = scanpy.pp.neighbors(adata, use_rep="X_pca", copy=True).obsp["connectivities"].toarray()
    assert_allclose(adata.obsp["connectivities"].toarray(), expected, atol=1e-3)
    assert not np.allclose(
        run_recipe_with_corrupted_search("scanpy").cells.obsp["connectivities"].toarray(), expected, atol=0.5
    )


def test_tsne_recipe_matches_builtin_embedding_quality():
    """Gradient descent amplifies rounding errors, so the embeddings are compared by their quality."""
    with threadpool_limits(1):
        result, corrupted = run_recipe("t-SNE"), run_recipe_with_corrupted_search("t-SNE")
        expected = TSNE(init="random", random_state=0).fit(X)
    assert result.tsne.kl_divergence_ == pytest.approx(expected.kl_divergence_, rel=0.2)
    assert trustworthiness(X, result.points) == pytest.approx(trustworthiness(X, expected.embedding_), abs=0.01)
    assert trustworthiness(X, corrupted.points) < 0.7


def test_dbscan_recipe_matches_builtin_clusters():
    expected = DBSCAN(4.5).fit_predict(X)
    assert expected.max() == 2
    assert_array_equal(run_recipe("DBSCAN").clusters, expected)
    assert not np.array_equal(run_recipe_with_corrupted_search("DBSCAN").clusters, expected)


def test_smote_recipe_matches_builtin_samples():
    rows, classes = pytest.importorskip("imblearn.over_sampling").SMOTE(random_state=0).fit_resample(X, y)
    result = run_recipe("SMOTE")
    assert_allclose(result.balanced_X, rows)
    assert_array_equal(result.balanced_y, classes)
    assert not np.allclose(run_recipe_with_corrupted_search("SMOTE").balanced_X, rows)


def test_embedding_classification_recipe_matches_sklearn():
    result = run_recipe("Classifying embeddings")
    reference = KNeighborsClassifier(10, metric="cosine", weights="distance").fit(X, y)
    assert_allclose(result.probabilities, reference.predict_proba(new_X))
    assert_allclose((result.distances, result.rows), reference.kneighbors(new_X))
    assert not np.allclose(
        run_recipe_with_corrupted_search("Classifying embeddings").probabilities, result.probabilities
    )
