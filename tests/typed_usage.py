"""What a user's type checker sees. mypy checks this file, and fails on any `type: ignore` that hides no error."""

from typing import assert_type

import numpy as np

from nearkin import AutoKNNClassifier, Index, KNeighborsClassifier, NearestNeighbors, dask
from nearkin.inspection.explanation import Explanation
from nearkin.search.results import Floats, Ints

X, y = np.eye(2), [0, 1]

model = AutoKNNClassifier(k=range(1, 9), weights=["uniform", "rank"], scoring="auc").fit(X, y)
assert_type(model, AutoKNNClassifier)
assert_type(model.predict_proba(X), Floats)
assert_type(model.explain(X), list[Explanation])
assert_type(Index(X).query(X), tuple[Floats, Ints])
assert_type(NearestNeighbors(n_neighbors=1, radius=2).fit(X).kneighbors(), tuple[Floats, Ints])
KNeighborsClassifier(3, weights="distance", ties="first")
dask.AutoKNNClassifier(sample_rows=100, scale="robust")

AutoKNNClassifier(scale="standardised")  # type: ignore[arg-type]
KNeighborsClassifier(weights="distanec")  # type: ignore[arg-type]
dask.AutoKNNClassifier(ties="last")  # type: ignore[arg-type]
Index(X, engine="trie")  # type: ignore[arg-type]

from nearkin import Nonsense  # type: ignore[attr-defined]  # noqa: E402, F401
