"""Output rows match input rows, and written files read back with the same values."""

import gzip
import io
import tracemalloc
from datetime import UTC, datetime
from pathlib import Path
from zoneinfo import ZoneInfo

import openpyxl
import pandas as pd
import polars as pl
import pytest

from nearkin import read_table
from nearkin.io import csv as csv_reader
from nearkin.io import queries, source
from nearkin.io.read import FileOptions, iter_table_chunks
from nearkin.io.write import write_table
from nearkin.model.serialization.read import read_model

FIXED_OPTIONS = "--plain --k 1 --metric euclidean --scale none --weights uniform"


def set_row_limit(monkeypatch, byte_count):
    for module in source, csv_reader:
        monkeypatch.setattr(module, "MAX_ROW_BYTES", byte_count)


@pytest.fixture
def predict(nearkin):
    """Return a function that predicts for a file or its text, and returns the output frame."""
    nearkin(f"fit fruit.csv {FIXED_OPTIONS} -o model")

    def predict_file(text=None, name="queries.csv", options=""):
        if text is not None:
            Path(name).write_text(text, newline="")
        outcome = nearkin(f"predict model {name} {options}")
        assert outcome.exit_code == 0, outcome.stderr
        return pl.read_csv(io.StringIO(outcome.stdout))

    return predict_file


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("weight,color\n101,red\n,\n205,yellow\n", [101, None, 205]),
        ('weight;color\n;\n101;red\n"";""\n', [None, 101, None]),
        ("weight\tcolor\n101\tred\n\t\n", [101, None]),
        (",\n101,red\n205,yellow\n", [None, 101, 205]),
        ("weight,color\n,\n", [None]),
        ("\nweight,color\n\n101,red\n  \n205,yellow\n\n", [101, 205]),
        ("Fruit,\n,\nweight,color\n101,red\n,\n205,yellow\n,\nSource: shop,\n,\n", [101, None, 205]),
    ],
)
def test_predict_keeps_empty_rows(predict, text, expected):
    assert predict(text)[:, 0].to_list() == expected


def test_predict_keeps_empty_rows_in_every_chunk(predict, monkeypatch):
    monkeypatch.setattr(source, "PREFIX_BYTES", 64)
    monkeypatch.setattr(csv_reader, "HEAD_BYTES", 64)
    monkeypatch.setattr(queries, "CHUNK_BYTES", 1000)
    text = "weight,color\n" + "101,red\n,\n\n" * 200 + ",\n" * 2000
    assert predict(text)["weight"].to_list() == [101, None] * 200 + [None] * 2000


def test_predict_keeps_empty_sheet_rows(predict):
    workbook = openpyxl.Workbook()
    for row in ["Fruit"], [], ["weight", "color"], [101, "red"], [], [205, "yellow"], [], ["Source: shop"]:
        workbook.active.append(row)
    workbook.save("queries.xlsx")
    assert predict(name="queries.xlsx")["weight"].to_list() == [101, None, 205]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("\nweight\n101\n\n205\n\n\n", [101, None, 205]),
        ('weight\n101\n""\n', [101, None]),
        ("weight\r\r\n101\r\r\n205\r\r\n", [101, 205]),
    ],
)
def test_predict_keeps_empty_rows_of_one_column(nearkin, predict, text, expected):
    nearkin(f"fit fruit.csv {FIXED_OPTIONS} --ignore color -o model")
    assert predict(text)["weight"].to_list() == expected


def test_impute_fills_empty_rows_and_reports_them(nearkin):
    Path("in.csv").write_text(Path("fruit.csv").read_text().replace("103,", ",,\n\n103,"))
    outcome = nearkin("impute in.csv -o out.csv")
    assert read_table("out.csv").drop_nulls().height == 21
    assert "line 8 has no value in any cell" in outcome.stderr


def test_fit_skips_empty_rows(nearkin):
    Path("in.csv").write_text(Path("fruit.csv").read_text().replace("103,", ",,\n\n103,") + ",,\n")
    assert "20 rows of 3 columns" in nearkin(f"fit in.csv {FIXED_OPTIONS}").stdout


def test_escaped_cells_read_back(tmp_path):
    frame = pl.DataFrame({"=name": ["-ve", "+ve", "@a", "=A1", "'=A1", "''-b", "'s-Hertogenbosch", "'-5", "-", "＝x"]})
    write_table([frame.with_row_index()], tmp_path / "t.csv")
    assert read_table(tmp_path / "t.csv").drop("index").equals(frame)


def test_predict_reads_its_own_output(nearkin, predict):
    Path("queries.csv").write_text("weight,color\n--,red\n205,yellow\n")
    nearkin("predict model queries.csv -o out.csv")
    assert predict(name="out.csv")["weight"].to_list() == ["'--", "205"]


def test_impute_keeps_cells_escaped(nearkin):
    text = "x,'@tag\n" + "1,'=A1\n9,'-ve\n" * 10
    Path("in.csv").write_text(text + "9,\n")
    assert nearkin("impute in.csv").stdout == text + "9,'-ve\n"


@pytest.mark.parametrize("zone", ["America/New_York", "UTC", "Asia/Kolkata"])
def test_xlsx_output_keeps_time_zone(tmp_path, zone):
    timestamp = datetime(2024, 7, 1, 12, tzinfo=ZoneInfo(zone))
    write_table([pl.DataFrame({"time": [timestamp]})], tmp_path / "t.xlsx")
    assert datetime.fromisoformat(openpyxl.load_workbook(tmp_path / "t.xlsx").active["A2"].value) == timestamp
    assert read_table(tmp_path / "t.xlsx").item().replace(tzinfo=UTC) == timestamp


def test_fit_uses_arff_row_weights(nearkin):
    header = "@relation r\n@attribute x real\n@attribute y {Bm,BM,NA,none}\n@data\n"
    Path("t.arff").write_text(header + "1,Bm,{5}\n2,BM\n3,NA,{0.5}\n4,none,{0}\n5,?\n" * 4)
    outcome = nearkin(f"fit t.arff {FIXED_OPTIONS} -o model")
    target = read_model(Path("model")).target
    assert target.classes.tolist() == ["BM", "Bm", "NA"]
    assert target.sample_weights.tolist() == [5, 1, 0.5] * 4
    assert "set aside 4 rows with no target" in outcome.stderr


def test_arff_numbers_ignore_the_training_decimal_mark(nearkin, predict):
    Path("t.csv").write_text("x;y\n" + "1,25;small\n1.250,5;large\n" * 5)
    nearkin(f"fit t.csv {FIXED_OPTIONS} -o model")
    assert predict("@relation r\n@attribute x real\n@data\n1.250\n")["prediction"].to_list() == ["small"]


def test_impute_keeps_arff_digits(nearkin):
    Path("t.arff").write_text(
        "@relation r\n@attribute x real\n@attribute y {a,NA}\n@data\n" + "1.250,a\n9,NA\n" * 9 + "?,a"
    )
    assert nearkin("impute t.arff").stdout == "x,y\n" + "1.250,a\n9,NA\n" * 9 + "1.250,a\n"


def test_fit_does_not_take_pandas_index_as_target(nearkin):
    pd.read_csv("fruit.csv").query("weight != 103").to_parquet("t.parquet")
    nearkin(f"fit t.parquet {FIXED_OPTIONS} -o model")
    model = read_model(Path("model"))
    assert (model.target.name, [*model.dataset.names]) == ("fruit", ["weight", "color"])


@pytest.mark.parametrize("level_count", [1, 2])
def test_fit_drops_unnamed_pandas_index_with_duplicates(nearkin, level_count):
    frame = pd.read_csv("fruit.csv")
    frame.set_index([frame.index // 4] * level_count).to_parquet("t.parquet")
    nearkin(f"fit t.parquet {FIXED_OPTIONS} -o model")
    assert [*read_model(Path("model")).dataset.names] == ["weight", "color"]


def test_missing_option_applies_to_categorical_queries(nearkin):
    header = "@relation r\n@attribute x {a,b,unknown}\n@attribute y {p,q,r}\n@data\n"
    Path("t.arff").write_text(header + "a,p\nb,q\nunknown,r\n" * 4)
    nearkin(f"fit t.arff {FIXED_OPTIONS} --missing unknown -o model")
    assert nearkin("predict model t.arff").stdout.splitlines()[3] == "unknown,r,r"


def test_pandas_index_is_not_matched_by_position(nearkin, predict):
    Path("t.csv").write_text(Path("fruit.csv").read_text().partition("\n")[2])
    nearkin(f"fit t.csv {FIXED_OPTIONS} -o model")
    pd.DataFrame({"a": [101, 205], "b": ["red", "yellow"]}, [300, 1]).to_parquet("queries.parquet")
    assert predict(name="queries.parquet")["prediction"].to_list() == ["apple", "melon"]


@pytest.mark.parametrize("command", ["predict model", "fit", "impute"])
@pytest.mark.parametrize("row_count", [1, 40_000])
@pytest.mark.parametrize("cell", ["x" * 131_073, '"' + "x,\n" * 50_000 + '"'], ids=["unquoted", "quoted"])
def test_long_cell_is_rejected(nearkin, predict, command, row_count, cell):
    Path("t.csv").write_text("weight,color\n" + "101,red\n" * row_count + f"102,{cell}\n103,red\n")
    message = f"line {row_count + 2} has a cell of more than 131,072 characters"
    assert nearkin(f"{command} t.csv").is_single_error(message)


def test_cell_limit_counts_characters(tmp_path):
    (tmp_path / "t.csv").write_text("a,b\n" + "101,red\n" * 40_000 + "1," + "é" * 131_072, "utf-8")
    assert read_table(tmp_path / "t.csv")["b"][-1] == "é" * 131_072


@pytest.mark.parametrize(
    ("prefix", "repeated", "chunk_bytes", "message"),
    [
        (b"", b"1", 1 << 16, "a line of more than 1 MB"),
        (b"a,b\n1,", b"x", 1 << 16, "a line of more than 1 MB"),
        (b"a,b\n1,", b"x", None, "a line of more than 1 MB"),
        (b"@relation r\n", b"x", None, "a line of more than 1 MB"),
        (b'a,b\n1,"', b"x" * 99 + b"\n", 1 << 16, "a cell of more than 131,072 characters"),
        (b'a,b\n1,"', b'","' + b"x" * 96 + b"\n", 1 << 16, "a row of more than 1 MB"),
    ],
    ids=range(6),
)
def test_oversized_gzip_input_is_rejected_in_bounded_memory(
    tmp_path, monkeypatch, prefix, repeated, chunk_bytes, message
):
    set_row_limit(monkeypatch, 1 << 20)
    chunk = gzip.compress(repeated * (1_000_000 // len(repeated)))
    (tmp_path / "t.gz").write_bytes(gzip.compress(prefix) + chunk * 500)
    tracemalloc.start()
    try:
        with pytest.raises(ValueError, match=message):
            list(iter_table_chunks(tmp_path / "t.gz", FileOptions(encoding="utf-8"), chunk_bytes))
        assert tracemalloc.get_traced_memory()[1] < 150e6
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(("first_row", "newline"), [('1,5" disk', "\n"), ("1,disk", "\r")])
def test_stray_quote_and_carriage_returns_are_streamed(tmp_path, monkeypatch, first_row, newline):
    set_row_limit(monkeypatch, 500)
    monkeypatch.setattr(source, "PREFIX_BYTES", 64)
    (tmp_path / "t.csv").write_text(newline.join(["a,b", first_row, *['2,"x,y"'] * 1000]), newline="")
    chunks = list(iter_table_chunks(tmp_path / "t.csv", FileOptions(), 200))
    assert max(map(len, chunks)) < 200
    assert [line for chunk in chunks for line in chunk.raw_table.line_numbers] == [*range(2, 1003)]
