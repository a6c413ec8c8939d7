"""Regression tests of `read_table`, with one fixture file for each class of defect."""

from datetime import datetime
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from nearkin import read_table

REPORTED_DIRECTORY = Path(__file__).with_name("reported")


def test_read_table_expands_magnitude_suffixes():
    rounded, exact = (
        read_table(REPORTED_DIRECTORY / name).to_numpy() for name in ("wan_yi.csv", "wan_yi_as_numbers.csv")
    )
    np.testing.assert_allclose(rounded, exact, rtol=0.05)


@pytest.mark.parametrize(
    ("name", "convert"),
    [
        ("units.csv", lambda cell: int(cell.removesuffix(" CC"))),
        ("brl.csv", lambda cell: float(cell[3:].replace(",", "."))),
        ("acct.csv", lambda cell: float(cell.strip(" $").replace(",", "").replace("-", "0"))),
        ("jan24.csv", lambda cell: datetime.strptime(cell, "%b-%y").date()),
        ("div0.csv", lambda cell: None if cell == "#DIV/0!" else float(cell)),
        ("gates.csv", str),
    ],
)
def test_read_table_parses_formatted_first_column(name, convert, caplog):
    cells = pd.read_csv(REPORTED_DIRECTORY / name, dtype=str).iloc[:, 0]
    assert read_table(REPORTED_DIRECTORY / name)[:, 0].to_list() == [*map(convert, cells)]
    assert caplog.text.count("#DIV/0! as missing") == (name == "div0.csv")


@pytest.mark.parametrize(
    ("name", "names", "first_row", "row_count"),
    [
        ("r_rownames.txt", ["column 1", "temp", "light", "busy"], (1, 20.51, 37, 0), 20),
        ("same_names.tsv", ["sport", "num", "num (2)"], ("a", 62, 110), 20),
        ("trail.csv", ["x", "y"], (51.1, "yes"), 24),
        ("qualtrics.csv", ["Q1", "Q2", "y"], (51.1, "a", "yes"), 24),
    ],
)
def test_read_table_reads_irregular_headers(name, names, first_row, row_count):
    frame = read_table(REPORTED_DIRECTORY / name)
    assert (frame.columns, frame.row(0), frame.height) == (names, first_row, row_count)


@pytest.mark.parametrize(
    ("name", "encoding"),
    [
        ("de_cp1252.csv", "cp1252"),
        ("deg_cp1252.csv", "cp1252"),
        ("ja_cp932.csv", "cp932"),
        ("ko_euc_kr.csv", "euc-kr"),
        ("tw_big5.csv", "big5"),
    ],
)
def test_read_table_detects_code_page_and_logs_example(name, encoding, caplog):
    expected, frame = pd.read_csv(REPORTED_DIRECTORY / name, encoding=encoding), read_table(REPORTED_DIRECTORY / name)
    assert (frame.columns, frame.rows()) == ([*expected], [*map(tuple, expected.to_numpy())])
    assert repr(frame.columns[0]) in caplog.text and "encoding=" in caplog.text


@pytest.mark.parametrize(
    "text", ["12 kg,a\n13 kg,a\n15 kg,b\n", "x,y,z\nAnn,5k,3M\nBo,950,1.2M\nCy,7.5k,80\nDi,12,7\n"]
)
def test_read_table_keeps_first_row_with_units(tmp_path, text):
    (tmp_path / "t.csv").write_text(text)
    assert read_table(tmp_path / "t.csv").row(0) in [(12, "a"), ("Ann", 5000, 3_000_000)]
