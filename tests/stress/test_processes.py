"""Process-level failures and concurrency: a full disk, SIGKILL, SIGINT, a closed pipe, and many threads."""

import shutil
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from nearkin import AutoKNNRegressor, KNeighborsRegressor, load
from nearkin.search import factory

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="uses Linux's limits and signals")

MODEL_PATH = Path(__file__).parents[1] / "model/saved/format-1/plain-classes.nearkin"
PREDICT_ARGUMENTS = ["predict", "m.nearkin", "q.csv"]


@pytest.fixture
def directory(tmp_path):
    shutil.copy(MODEL_PATH, tmp_path / "m.nearkin")
    (tmp_path / "q.csv").write_text("size,kind,day,ok\n" + "1.5,a,2024-01-05,yes\n" * 20_000)
    return tmp_path


def start_cli(directory, arguments, setup_code="", **options):
    script = f"{setup_code}\nfrom nearkin.cli.app import launch\nlaunch()"
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, **options}
    return subprocess.Popen([sys.executable, "-c", script, *arguments], cwd=directory, text=True, **options)


def read_error_lines(process):
    return [line for line in process.stderr.read().splitlines() if not line.startswith("Compiling")]


@pytest.mark.parametrize("name", ["p.csv", "p.parquet", "p.xlsx"])
def test_full_disk_prints_one_error_and_preserves_output(directory, name):
    (directory / name).write_text("old")
    limit = "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000))"
    with start_cli(directory, [*PREDICT_ARGUMENTS, "-o", name], limit) as process:
        (line,) = read_error_lines(process)
    assert process.returncode == 1 and line.startswith(f"Error: {name}") and "too large" in line
    assert (directory / name).read_text() == "old" and len([*directory.iterdir()]) == 3


def test_full_stdout_prints_one_error(directory):
    with Path("/dev/full").open("w") as full, start_cli(directory, PREDICT_ARGUMENTS, stdout=full) as process:
        (line,) = read_error_lines(process)
    assert process.returncode == 1 and "No space left" in line


def test_sigkill_during_save_preserves_existing_model(directory):
    kill_on_close = "import os, zipfile; zipfile.ZipFile.close = lambda self: os.kill(os.getpid(), 9)"
    with start_cli(directory, ["fit", "--example", "--plain", "--k", "3", "-o", "m.nearkin"], kill_on_close) as process:
        process.communicate()
    assert process.returncode == -9 and (directory / "m.nearkin").read_bytes() == MODEL_PATH.read_bytes()


def test_closed_pipe_prints_no_error(directory):
    with start_cli(directory, PREDICT_ARGUMENTS) as process:
        assert process.stdout.readline().endswith("prediction\n")
        process.stdout.close()
        assert read_error_lines(process) == []


def test_sigint_prints_no_error_and_saves_nothing(directory):
    with start_cli(
        directory, ["fit", "--example"], "import signal; signal.signal(2, signal.default_int_handler)"
    ) as process:
        while not process.stdout.readline().startswith("Task"):
            pass
        process.send_signal(signal.SIGINT)
        assert read_error_lines(process) == []
    assert process.returncode == 130 and not (directory / "penguins.nearkin").exists()


def test_concurrent_queries_match_serial_with_lazy_indexes(tmp_path, monkeypatch):
    monkeypatch.setattr(factory, "MAX_EAGER_BUILD_VALUES", 0)
    X = np.random.default_rng(0).normal(size=(3000, 12)).round(1)
    model, y = AutoKNNRegressor().fit(X[:2600], X[:2600, 0] * X[:2600, 1]), X[:, 0]
    model.save(tmp_path / "m")
    loaded, updated = (
        load(tmp_path / "m"),
        KNeighborsRegressor().fit(X[:2000], y[:2000]).partial_fit(X[2000:], y[2000:]),
    )
    assert loaded.model_.members[0].source.get_index().engine == "deferred"

    def predict_all(model, kneighbors_model, rows):
        return [
            model.predict(rows),
            *model.predict_interval(rows).T,
            kneighbors_model.predict(rows),
            [explanation.rows[0] for explanation in model.explain(rows)],
        ]

    with ThreadPoolExecutor(8) as pool:
        batch_outputs = [*pool.map(lambda rows: predict_all(loaded, updated, rows), np.split(X[2600:2700] + 0.01, 100))]
    assert_array_equal(
        np.hstack(batch_outputs), predict_all(model, KNeighborsRegressor().fit(X, y), X[2600:2700] + 0.01)
    )
