import numpy as np

from nearkin import AutoKNNRegressor
from nearkin.inspection.explanation import explain_queries
from nearkin.model.member import encode_training_rows
from nearkin.preprocessing.dataframes import read_training_dataset
from nearkin.preprocessing.encoder import Encoder, fit_encoder


def test_explain_uses_same_duplicate_groups_as_target_sums():
    X, y = np.repeat(np.arange(50.0), 8)[:, None], np.arange(400.0)
    estimator = AutoKNNRegressor(plain=True, k=8, metric="euclidean", scale="none", weights="uniform").fit(X, y)
    model = estimator.remove([0]).model_  # Its members have not grouped their rows yet.
    (explanation,) = explain_queries(model, model.dataset.take(slice(398, 399)))
    assert explanation.prediction == y[-8:].mean() and sorted(explanation.rows) == [*range(392, 400)]


def test_encode_training_rows_uses_one_block_for_wide_table(monkeypatch):
    dataset, block_sizes, encode = (
        read_training_dataset(np.random.default_rng(0).random((200, 3000))),
        [],
        Encoder.encode,
    )
    encoder = fit_encoder(dataset, "standard", "euclidean")
    monkeypatch.setattr(Encoder, "encode", lambda self, rows: block_sizes.append(len(rows)) or encode(self, rows))
    assert np.array_equal(encode_training_rows(dataset, encoder, None, 1), encode(encoder, dataset).coordinates)
    assert block_sizes == [200]
