"""Workers that are forked after polars has started its threads."""

import logging
import multiprocessing
import subprocess
import sys
from logging.handlers import BufferingHandler

import numpy as np
import pandas as pd
import polars as pl
import pytest
from numpy.testing import assert_array_equal

from nearkin import AutoKNNClassifier, AutoKNNRegressor, load, read_table

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="forks")

RNG = np.random.default_rng(0)
DAYS = pd.Series(pd.date_range("2024-01-01", periods=60))
FRAME = pd.DataFrame(
    {
        "size": RNG.normal(size=60),
        "color": RNG.choice(["red", "blue", "green"], 60),
        "price": [f"1.{n:03},5" for n in RNG.integers(1000, size=60)],
        "sold": DAYS.dt.strftime("%d/%m/%Y"),
        "made": DAYS.dt.tz_localize("UTC"),
        "shop": pd.Categorical(RNG.choice(["a", "b"], 60)),
        "grade": pd.Categorical(RNG.choice(["low", "high"], 60), ["low", "high"], ordered=True),
        "new": RNG.random(60) < 0.5,
    }
)
Y = FRAME["size"].to_numpy() + RNG.normal(size=60)


def run_in_fork(function):
    """Return the result of `function` in a forked daemon process, which, like a Pool worker, cannot have children."""
    context = multiprocessing.get_context("fork")
    parent_end, child_end = context.Pipe()
    pl.Series(["b", "a"]).sort()

    def send_result():
        try:
            child_end.send(function())
        except Exception as error:
            child_end.send(error)

    worker = context.Process(target=send_result, daemon=True)
    worker.start()
    try:
        assert parent_end.poll(120), "the worker timed out"
        return parent_end.recv()
    finally:
        worker.kill()
        worker.join()


def test_forked_worker_fits_and_predicts_like_parent(tmp_path):
    tables = [FRAME, FRAME.to_numpy(), FRAME[["size"]], FRAME[["size"]].to_numpy(), pl.from_pandas(FRAME)]

    def fit_and_predict():
        outputs = []
        for X in tables:
            AutoKNNRegressor().fit(X, Y).save(tmp_path / "m")
            model = load(tmp_path / "m")
            outputs += [model.predict(X), model.predict(X[:1]), model.predict_interval(X).ravel()]
        model = AutoKNNClassifier().fit(FRAME, Y > 0).partial_fit(FRAME, Y > 0)
        return np.concatenate([*outputs, model.predict_proba(FRAME).ravel(), model.explain(FRAME)[0].weights])

    expected = fit_and_predict()
    assert_array_equal(run_in_fork(fit_and_predict), expected)


def test_forked_worker_receives_warnings_and_errors():
    def collect_warning():
        logging.getLogger("nearkin").addHandler(handler := BufferingHandler(99))
        model = AutoKNNRegressor(k=1).fit(FRAME.assign(color=["red", "blue"] * 29 + ["Red"] * 2), Y)
        with pytest.raises(ValueError, match="Row 0: 'x' in the column 'price'"):
            model.predict(FRAME.assign(price="x"))
        return len(model.predict(FRAME)), handler.buffer[0].getMessage()

    prediction_count, message = run_in_fork(collect_warning)
    assert prediction_count == len(FRAME) and "read 'Red' as 'red'" in message


def test_forked_worker_raises_for_polars_results(tmp_path):
    FRAME.to_csv(tmp_path / "t.csv")
    model = AutoKNNRegressor(k=3).fit(FRAME, Y)
    (explanation,) = model.explain(FRAME[:1])
    for function in lambda: read_table(tmp_path / "t.csv"), model.audit, explanation.frame, explanation.__repr__:
        error = run_in_fork(function)
        assert isinstance(error, RuntimeError) and "spawn" in str(error)


def test_forked_worker_uses_polars_if_parent_only_imported_it(tmp_path):
    (tmp_path / "t.csv").write_text("a,b\n1,x\n2,y\n")
    script = (
        "from multiprocessing import get_context; from nearkin import read_table\n"
        "with get_context('fork').Pool(1) as pool: print(len(pool.apply(read_table, ['t.csv'])))"
    )
    assert subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path, timeout=120) == b"2\n"
