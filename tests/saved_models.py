"""Model files in each released format, with their queries and expected outputs. Their rows are synthetic."""

import json
from pathlib import Path

import numpy as np
import polars as pl

SAVED_DIRECTORY = Path(__file__).parent / "model/saved"
MODEL_PATHS = sorted(SAVED_DIRECTORY.glob("*/*.nearkin"))


def get_test_id(path):
    return f"{path.parent.name}/{path.stem}"


def read_expected(path):
    return json.loads(path.with_suffix(".json").read_text("utf-8"))


def read_queries(path):
    """Return the queries for the model at `path`. Those for a model of a matrix are one column of lists."""
    queries, column = pl.read_json(path.with_name("queries.json")), read_expected(path).get("matrix")
    return queries if column is None else np.array(queries[column].to_list())
