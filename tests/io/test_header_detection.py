"""Tests of the classification of rows as headers, totals and data."""

import numpy as np
import pytest

from nearkin import read_table
from nearkin.io import csv, header_detection, source
from nearkin.io.read import FileOptions, iter_table_chunks

FUEL_CSV = "brand,price,pumps\nShell,1.62,4\nEsso,1.71,12\nAral,1.58,6\nJet,1.49,2\n"


@pytest.fixture
def path(tmp_path):
    return tmp_path / "t.csv"


@pytest.mark.parametrize("last_row", ["Total,1.55,7", "Total,1.6,9", "Sum,0,0", "合计,,3", "Average,1.55,7"])
def test_find_data_end_keeps_total_label_without_sums(path, last_row, caplog):
    path.write_text(FUEL_CSV + last_row, "utf-8")
    assert read_table(path).height == 5
    assert "kept the last row" in caplog.text


@pytest.mark.parametrize(
    "last_row",
    [
        "Total,6.4,24",
        "Total,1.6,24",
        "Total,1.63,24",  # a weighted mean
        "Total,6.41,",  # of numbers that were rounded afterwards
        "Total,1.6,6",
        "Average,1.6,6\nTotal,6.4,24",
        "Total,6.4,24\nAverage,1.6,6\nSource: us",
    ],
)
def test_find_data_end_skips_row_of_sums_or_means(path, last_row):
    path.write_text(FUEL_CSV + last_row)
    assert read_table(path)["brand"].to_list() == ["Shell", "Esso", "Aral", "Jet"]


def test_drop_subtotals_drops_subtotal_in_last_row(path):
    path.write_text(FUEL_CSV + "Subtotal,6.4,24\nAvia,1.5,1\nStar,1.5,2\nOil,1.5,3\nSubtotal,4.5,6\n")
    assert read_table(path).height == 7


@pytest.mark.parametrize("names", [",shape,kind", "shape,kind"])
def test_detect_header_finds_header_of_text_columns_with_row_numbers(path, names):
    path.write_text(f"{names}\n1,round,a\n2,flat,b\n3,round,b\n")
    assert read_table(path).columns == ["column 1", "shape", "kind"]


def test_find_data_end_keeps_total_label_in_text_table(path):
    path.write_text("brand,country\nShell,UK\nBP,UK\nEsso,US\nTotal,France\n")
    assert read_table(path).height == 4


@pytest.mark.parametrize(("last_row", "rows"), [("Total,4498500", 3000), (",4498500", 3000), ("Total,7", 3001)])
@pytest.mark.parametrize("chunk_bytes", [None, 2000])
def test_find_data_end_sums_all_chunks(path, monkeypatch, last_row, rows, chunk_bytes):
    monkeypatch.setattr(source, "PREFIX_BYTES", 64)
    monkeypatch.setattr(csv, "HEAD_BYTES", 300)
    path.write_text("kind,n\n" + "".join(f"{'ab'[index % 2]},{index}\n" for index in range(3000)) + last_row)
    assert sum(map(len, iter_table_chunks(path, FileOptions(), chunk_bytes))) == rows


def make_spectra_csv(column_count, labels=("hi", "lo")):
    cells = np.random.default_rng(0).normal(size=(40, column_count)).round(3)
    return "".join(
        ",".join([*map(str, row), *labels[index % 2 : index % 2 + 1]]) + "\n" for index, row in enumerate(cells)
    )


@pytest.mark.parametrize(
    ("names", "rows"),
    [
        ("400,410,420,430,440,450,variety", make_spectra_csv(6)),
        ("4000.5,3998.1,3995.9,variety", make_spectra_csv(3)),
        ("0.1,0.2,0.3,0.4,variety", make_spectra_csv(4)),
        ("400.5,402.1,404.9,protein", make_spectra_csv(4, ())),
        ("400,410,420,430", make_spectra_csv(4, ())),
    ],
    ids=range(5),
)
def test_detect_header_accepts_numeric_axis(path, names, rows):
    path.write_text(f"{names}\n{rows}")
    assert read_table(path).columns == names.split(",")


@pytest.mark.parametrize("first", ["0.1,0.25,0.3,0.9,rare", "0.1,0.2,0.3,0.4,hi", "900,-900,900,900,rare"])
def test_detect_header_keeps_first_row_with_one_anomaly(path, first):
    path.write_text(f"{first}\n{make_spectra_csv(4)}")
    assert read_table(path).height == 41


def test_detect_header_rejects_ambiguous_numeric_axis(path):
    path.write_text("400.5,402.1,404.9\n" + make_spectra_csv(3, ()))
    with pytest.raises(ValueError, match="header=True or header=False"):
        read_table(path)


@pytest.mark.parametrize("start", ["x^2", "x^", "xگ"])
def test_read_table_reads_text_with_compression_prefix(path, monkeypatch, start):
    monkeypatch.setattr(source, "PREFIX_BYTES", 64)
    monkeypatch.setattr(csv, "HEAD_BYTES", 300)
    path.write_text(f"{start},y\n" + "".join(f"{start}{index % 2},{index}\n" for index in range(3000)), "utf-8")
    assert read_table(path, encoding="utf-8")["y"].to_list() == list(range(3000))
    assert sum(map(len, iter_table_chunks(path, FileOptions(encoding="utf-8"), 2000))) == 3000


@pytest.mark.parametrize("header", ["", "car,engine\n"])
def test_names_option_replaces_header_above_numbers_with_units(tmp_path, header):
    (tmp_path / "t.csv").write_text(header + "a4,1.8 L\ngolf,2.0 L\npolo,\nka,1.2 L\n")
    table = read_table(tmp_path / "t.csv", names=["model", "litres"])
    assert table["litres"].to_list() == [1.8, 2.0, None, 1.2]


@pytest.mark.parametrize(("first", "are_sums"), [("", False), ("", True), ("Total", True)])
def test_find_data_end_parse_count_is_independent_of_column_count(path, monkeypatch, first, are_sums):
    values, parsed_lengths, parse = (
        np.random.default_rng(0).integers(1, 99, (8, 200)),
        [],
        header_detection.parse_by_decimal_mark,
    )
    monkeypatch.setattr(
        header_detection, "parse_by_decimal_mark", lambda cells: parsed_lengths.append(len(cells)) or parse(cells)
    )
    last_row = values.sum(axis=0) + (not are_sums)
    rows = [[f"x{index}" for index in range(201)], *([7, *row] for row in values), [first, *last_row]]
    path.write_text("\n".join(",".join(map(str, row)) for row in rows))
    assert read_table(path).height == 9 - are_sums
    assert len(parsed_lengths) <= 4
    assert are_sums or sum(parsed_lengths) < 200


def test_find_data_end_keeps_row_with_only_leading_sums(path):
    path.write_text("\n".join([",".join("abcdefghijklm"), *["x" + ",1" * 12] * 6, ",6" * 11 + ",1"]))
    assert read_table(path).height == 7
