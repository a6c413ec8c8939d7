import subprocess
import sys

import dask.array as da
import dask.dataframe as dd
import pandas as pd
import polars as pl
import pytest
from numpy.testing import assert_array_equal

import nearkin.dask
from nearkin import AutoKNNClassifier, AutoKNNRegressor
from nearkin.cli.options import EXAMPLE

PENGUINS = pd.read_csv(EXAMPLE)
X = PENGUINS.drop(columns="species")


@pytest.fixture(scope="module")
def model():
    return AutoKNNClassifier().fit(X[::2], PENGUINS["species"][::2])


@pytest.fixture
def input_directory(tmp_path):
    for number in range(3):
        partition = X[120 * number : 120 * number + 120].replace("Dream", "Atlantis")
        partition.to_parquet(tmp_path / f"part-{number}.parquet", index=False)
        partition.to_csv(tmp_path / f"part-{number}.csv", index=False, sep=";")
    return tmp_path


def test_predict_matches_local_model_on_each_partition(client, model):
    frame = dd.from_pandas(X, npartitions=5)
    predicted = nearkin.dask.predict(model, frame[frame["island"] != "Biscoe"]).compute()
    assert predicted.tolist() == model.predict(X.loc[predicted.index]).tolist()
    assert len(predicted) == 176
    numbers = X.select_dtypes("number").to_numpy()
    regressor = AutoKNNRegressor(plain=True, k=3).fit(numbers, range(len(X)))
    assert_array_equal(
        nearkin.dask.predict(regressor, da.from_array(numbers, 100)).compute(), regressor.predict(numbers)
    )


@pytest.mark.parametrize("suffix", ["parquet", "csv"])
def test_predict_command_processes_each_file_on_cluster(cluster, model, input_directory, suffix):
    model.save(input_directory / "m")
    arguments = f"predict m part-*.{suffix} --scheduler {cluster.scheduler_address} -o out --proba".split()
    process = subprocess.run(
        [sys.executable, "-m", "nearkin", *arguments], cwd=input_directory, capture_output=True, text=True
    )
    assert process.stderr.count("Atlantis") == 1
    assert "344 predictions to 3 files" in process.stderr
    written = getattr(pl, f"read_{suffix}")(input_directory / "out" / f"*.{suffix}")
    assert written["prediction"].to_list() == model.predict(X.replace("Dream", "Atlantis")).tolist()
    assert "probability Gentoo" in written.columns


def test_predict_files_rejects_overwriting_input_and_names_invalid_file(client, model, input_directory):
    with pytest.raises(ValueError, match="is an input"):
        nearkin.dask.predict_files(model, f"{input_directory}/*.csv", input_directory)
    with pytest.raises(ValueError, match="No file matches"):
        nearkin.dask.predict_files(model, f"{input_directory}/*.tsv", input_directory / "out")
    (input_directory / "part-1.csv").write_text("island,sex\nDream,male\n")
    with pytest.raises(ValueError, match=r"part-1\.csv lacks the column"):
        nearkin.dask.predict_files(model, f"{input_directory}/*.csv", input_directory / "out")


def test_predict_files_skips_empty_file(model, input_directory, caplog):
    X[:0].to_csv(input_directory / "part-1.csv", index=False)
    written = nearkin.dask.predict_files(model, input_directory / "*.csv", input_directory / "out/today")
    assert [path.name for path in written] == ["part-0.csv", "part-2.csv"]
    assert "no rows" in caplog.text


def test_training_file_is_not_replaced(model, input_directory):
    (output_directory := input_directory / "train").mkdir()
    PENGUINS.to_csv(output_directory / "part-1.csv", index=False)
    expected = {"part-1.csv": (output_directory / "part-1.csv").read_bytes()}
    with pytest.raises(ValueError, match="training file"):
        nearkin.dask.predict_files(model, input_directory / "*.csv", output_directory)
    assert {path.name: path.read_bytes() for path in output_directory.iterdir()} == expected


def test_input_is_not_replaced_through_hard_link(model, input_directory):
    (input_directory / "out").mkdir()
    (input_directory / "out/part-0.csv").hardlink_to(input_directory / "part-1.csv")
    with pytest.raises(ValueError, match="is an input"):
        nearkin.dask.predict_files(model, input_directory / "*.csv", input_directory / "out")


def test_inputs_with_same_name_are_refused(model, input_directory):
    (input_directory / "other").mkdir()
    paths = [
        input_directory / "part-0.csv",
        (input_directory / "part-1.csv").copy(input_directory / "other/part-0.csv"),
    ]
    with pytest.raises(ValueError, match="same file"):
        nearkin.dask.predict_files(model, paths, input_directory / "out")


@pytest.mark.parametrize("suffix", ["parquet", "csv"])
def test_earlier_predictions_are_replaced(model, input_directory, suffix):
    first, second = (
        nearkin.dask.predict_files(model, input_directory / f"*.{suffix}", input_directory / "out") for _ in range(2)
    )
    assert second == first


def test_parquet_parts_keep_input_schema_whatever_their_values(model, tmp_path):
    inputs = [
        pl.from_pandas(X[:2]).with_columns(code=pl.Series(codes, dtype=pl.String))
        for codes in (["1", "2"], ["1.5", "2"], ["007", "A1"], [None, None])
    ]
    for index, frame in enumerate(inputs):
        frame.write_parquet(tmp_path / f"{index}.parquet")
    written = nearkin.dask.predict_files(model, tmp_path / "*.parquet", tmp_path / "out", level=0.9)
    expected = {**inputs[0].schema, "prediction": pl.String, "set": pl.String}
    assert [dict(pl.read_parquet_schema(path)) for path in written] == [expected] * 4
    assert pl.read_parquet([*written])["code"].equals(pl.concat(inputs)["code"])
