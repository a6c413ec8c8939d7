"""Free text and embeddings in files."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import polars as pl
import pytest

from nearkin import read_table

PRODUCTS = ["tea", "jam", "rice", "soup", "cake", "bread", "salt", "honey", "coffee", "butter"]
ADJECTIVES_BY_LABEL = {"bad": ["awful", "nasty"], "good": ["great", "lovely"]}


def test_fit_predict_and_explain_support_text_column(nearkin):
    rows = [
        (f"This {product} is {word}, I say", label)
        for product in PRODUCTS
        for label in ADJECTIVES_BY_LABEL
        for word in ADJECTIVES_BY_LABEL[label]
    ]
    pl.DataFrame(rows, ["review", "mood"], orient="row").write_csv("reviews.csv")
    assert "Text:       review" in nearkin("fit reviews.csv --metric euclidean").stdout
    pl.DataFrame({"review": ["this milk is lovely", "a nasty tea I say"]}).write_csv("new.csv")
    assert nearkin("predict reviews.nearkin new.csv").stdout.endswith("lovely,good\na nasty tea I say,bad\n")
    assert "is nasty, I say" in nearkin("explain reviews.nearkin --row", "nasty tea").stdout
    code = "import sys; from nearkin.cli.app import app; app(sys.argv[1:], standalone_mode=False)"
    command = [sys.executable, "-c", f"{code}; assert 'sklearn' not in sys.modules", "predict", "reviews.nearkin"]
    assert subprocess.run([*command, "--row", "great"], capture_output=True, text=True, check=True).stdout == "good\n"


def test_neighbors_matches_similar_names_without_target(nearkin):
    Path("firms.csv").write_text(f"name,n\nAcme Ltd,1\n=Globex Inc,1\n{'Initech ' * 20},1\n北京烤鸭店,1\n", "utf-8")
    Path("typed.csv").write_text("name,n\nglobx inc.,1\n北京烤鸭,1\nACME,1\ninitec,1\n", "utf-8")
    assert nearkin("neighbors firms.csv typed.csv --text name --k 1 -o found.csv").exit_code == 0
    result = pl.read_csv("found.csv")
    assert result["neighbor"].to_list() == [2, 4, 1, 3]
    assert result["query name"][2] == "ACME"
    assert result["neighbor name"].to_list() == [
        "'=Globex Inc",
        "北京烤鸭店",
        "Acme Ltd",
        ("Initech " * 9)[:67] + "...",
    ]


@pytest.mark.parametrize(
    "cells",
    [
        ["Acme Ltd", "Globex Inc", "Initech Corp"],
        ["this was awful", "I love it", "so so"],
        ["很好吃，下次还来", "太慢了，菜凉了，不推荐", "一般，还行", "好，很好"],
    ],
)
def test_read_table_does_not_split_single_text_column(cells, tmp_path):
    (tmp_path / "t.csv").write_text("\n".join(["review", *cells]), "utf-8")
    assert read_table(tmp_path / "t.csv").to_dict(as_series=False) == {"review": cells}


def test_fit_and_predict_support_parquet_embeddings(nearkin):
    y = np.arange(40) % 2
    frame = pl.DataFrame({"vector": (np.random.default_rng(0).normal(size=(40, 9)) + 3 * y[:, None]).tolist(), "y": y})
    frame.write_parquet("rows.parquet")
    assert "Embeddings: vector" in nearkin("fit rows.parquet --metric euclidean").stdout
    assert nearkin("predict rows.nearkin rows.parquet -o out.parquet").exit_code == 0
    assert pl.read_parquet("out.parquet")["prediction"].to_list() == y.tolist()
    assert nearkin("predict rows.nearkin --row 5").is_single_error("lists of 9 numbers")
