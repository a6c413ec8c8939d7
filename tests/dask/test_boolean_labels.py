"""Dask converts a column of booleans and None to strings."""

import dask.dataframe as dd
import pandas as pd
import pytest

from nearkin.dask import AutoKNNClassifier


def make_frame(labels):
    return dd.from_pandas(pd.DataFrame({"x": range(len(labels)), "y": labels}), npartitions=3)


@pytest.mark.parametrize("sample_rows", [30, 1000])
def test_boolean_target_with_missing_values_has_boolean_classes(sample_rows):
    model = AutoKNNClassifier(plain=True, k=1, sample_rows=sample_rows).fit(make_frame([True, False, None] * 30), "y")
    assert model.predict([[0], [1]]).tolist() == [True, False]


def test_boolean_target_with_missing_values_is_scored():
    frame = make_frame([True, False, None] * 30)
    assert AutoKNNClassifier(plain=True, k=1).fit(frame, "y").score(frame, "y") == 1


def test_labels_stay_strings_if_one_outside_the_sample_is_not_a_boolean():
    frame = make_frame(["True", "False"] * 500 + ["Unknown"])
    model = AutoKNNClassifier(plain=True, k=1, sample_rows=20).fit(frame, "y")
    assert model.classes_.tolist() == ["False", "True", "Unknown"]


def test_boolean_target_of_dask_is_scored_against_rows_in_memory():
    frame = make_frame([True, False, None] * 30)
    assert AutoKNNClassifier(plain=True, k=1).fit(frame, "y").score(frame[["x"]].compute(), frame["y"]) == 1
