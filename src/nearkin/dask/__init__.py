"""Distributed search and prediction. Dask handles all scheduling, data transfer and failure recovery.

index.py                 `Index` over a Dask array, with one shard per chunk, and its measured recall
shards.py                one shard of that index, and the search of all shards in rounds
spatial_partitioning.py  one shard per region for low-dimensional rows, and the routing of queries to regions
estimators.py            the Auto estimators, which tune on a sample and predict from all shards
partitions.py            query batches; and aligning, sampling and parsing the training partitions
source.py                the model's shards, their merged neighbors, and the rows that explanations need
serialization.py         saving and loading an estimator as a directory
batch_predict.py         applying a single-machine model to many partitions or files
"""

try:
    import dask.array
    import dask.dataframe  # noqa: F401
    import distributed  # noqa: F401
except ImportError as error:
    raise ImportError(
        f'nearkin.dask requires Dask ({error}). In a clone of nearkin, run: pip install ".[dask]"'
    ) from None

from nearkin.dask.batch_predict import predict, predict_files
from nearkin.dask.estimators import AutoKNNClassifier, AutoKNNRegressor, load
from nearkin.dask.index import Index

__all__ = ["AutoKNNClassifier", "AutoKNNRegressor", "Index", "load", "predict", "predict_files"]
