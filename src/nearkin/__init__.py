"""Self-tuning k-nearest-neighbour classification and regression, on a fast exact search.

Public names are imported lazily, so a program that uses only `Index` never imports scikit-learn.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from nearkin._eager_imports import install_import_filter as _install_import_filter

_install_import_filter()

# These register a fork handler and a `threadpool_limits` controller, which must precede the first use of a name.
from nearkin import _fork_safety  # noqa: E402, F401
from nearkin.runtime import parallel as _parallel  # noqa: E402, F401

__version__ = "0.1.0"

_MODULE_BY_NAME = {
    "AutoKNNClassifier": "estimators._auto",
    "AutoKNNRegressor": "estimators._auto",
    "AutoKNNImputer": "estimators._auto_imputer",
    "load": "estimators._auto",
    "AutoNeighbors": "estimators._auto_neighbors",
    "KNeighborsTransformer": "estimators._unsupervised",
    "NearestNeighbors": "estimators._unsupervised",
    "RadiusNeighborsTransformer": "estimators._unsupervised",
    "kneighbors_graph": "estimators._unsupervised",
    "radius_neighbors_graph": "estimators._unsupervised",
    "KNNImputer": "estimators._knn_imputer",
    "KNeighborsClassifier": "estimators._supervised",
    "KNeighborsRegressor": "estimators._supervised",
    "RadiusNeighborsClassifier": "estimators._supervised",
    "RadiusNeighborsRegressor": "estimators._supervised",
    "LocalOutlierFactor": "estimators._lof",
    "BallTree": "estimators._trees",
    "KDTree": "estimators._trees",
    "read_table": "io.read",
    "Index": "search",
}

# Type checkers get static imports, because a module-level `__getattr__` would make them accept any name.
if TYPE_CHECKING:
    from nearkin.estimators._auto import AutoKNNClassifier as AutoKNNClassifier
    from nearkin.estimators._auto import AutoKNNRegressor as AutoKNNRegressor
    from nearkin.estimators._auto import load as load
    from nearkin.estimators._auto_imputer import AutoKNNImputer as AutoKNNImputer
    from nearkin.estimators._auto_neighbors import AutoNeighbors as AutoNeighbors
    from nearkin.estimators._knn_imputer import KNNImputer as KNNImputer
    from nearkin.estimators._lof import LocalOutlierFactor as LocalOutlierFactor
    from nearkin.estimators._supervised import KNeighborsClassifier as KNeighborsClassifier
    from nearkin.estimators._supervised import KNeighborsRegressor as KNeighborsRegressor
    from nearkin.estimators._supervised import RadiusNeighborsClassifier as RadiusNeighborsClassifier
    from nearkin.estimators._supervised import RadiusNeighborsRegressor as RadiusNeighborsRegressor
    from nearkin.estimators._trees import BallTree as BallTree
    from nearkin.estimators._trees import KDTree as KDTree
    from nearkin.estimators._unsupervised import KNeighborsTransformer as KNeighborsTransformer
    from nearkin.estimators._unsupervised import NearestNeighbors as NearestNeighbors
    from nearkin.estimators._unsupervised import RadiusNeighborsTransformer as RadiusNeighborsTransformer
    from nearkin.estimators._unsupervised import kneighbors_graph as kneighbors_graph
    from nearkin.estimators._unsupervised import radius_neighbors_graph as radius_neighbors_graph
    from nearkin.io.read import read_table as read_table
    from nearkin.search import Index as Index
else:
    __all__ = sorted(_MODULE_BY_NAME)

    def __getattr__(name: str) -> Any:
        if name not in _MODULE_BY_NAME:
            raise AttributeError(f"module 'nearkin' has no attribute {name!r}")
        return getattr(import_module(f"nearkin.{_MODULE_BY_NAME[name]}"), name)

    def __dir__() -> list[str]:
        return [*__all__, "__version__"]
