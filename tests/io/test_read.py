"""Tests of `read_table` on delimited text."""

import doctest
import gzip
import io
import json
import subprocess
import sys
from datetime import date, datetime
from pathlib import Path

import numpy as np
import polars as pl
import pytest
from polars.testing import assert_frame_equal

from nearkin import read_table
from nearkin.io import csv, source
from nearkin.io import read as read_module
from nearkin.io.raw_table import RawTable
from nearkin.io.read import FileOptions, iter_table_chunks
from nearkin.preprocessing.parsing import parser as parser_module

IRREGULAR_DIRECTORY = Path(__file__).with_name("awkward")
EXPECTED_TABLES = json.loads((IRREGULAR_DIRECTORY / "truth.json").read_text(encoding="utf-8"))
CLEAN_CSV = "size,price,kind\n" + "".join(f"{n},{n}.5,{'ab'[n % 2]}\n" for n in range(3, 11))


@pytest.fixture(params=["csv", "polars"])
def csv_backend(request, monkeypatch):
    """Select the csv module or the polars fast path, which must give the same tables and errors."""
    if request.param == "polars":
        monkeypatch.setattr(csv, "HEAD_BYTES", 300)
        monkeypatch.setattr(csv, "HEAD_ROWS", 0)


@pytest.fixture
def read_text(tmp_path):
    def read_text(text, **options):
        path = tmp_path / "t.csv"
        path.write_bytes(text.encode() if isinstance(text, str) else text)
        return read_table(path, **options)

    return read_text


@pytest.mark.parametrize("name", [name for name, expected in EXPECTED_TABLES.items() if expected != "error"])
def test_read_table_matches_expected_table_for_irregular_file(name, csv_backend):
    header, rows = EXPECTED_TABLES[name]
    frame = read_table(IRREGULAR_DIRECTORY / name)
    assert frame.columns == (header or [f"column {number + 1}" for number in range(len(rows[0]))])
    for column, cells in zip(frame.iter_columns(), zip(*rows, strict=True), strict=True):
        convert = {pl.String: str, pl.Date: date.fromisoformat, pl.Datetime: datetime.fromisoformat}
        assert column.to_list() == [
            convert.get(column.dtype.base_type(), float)(cell) if cell else None for cell in cells
        ]


@pytest.mark.parametrize("name", [name for name, expected in EXPECTED_TABLES.items() if expected == "error"])
def test_read_table_reports_line_and_column_of_malformed_file(name, csv_backend):
    with pytest.raises(ValueError, match=r"line \d+.* column \d+"):
        read_table(IRREGULAR_DIRECTORY / name)


@pytest.mark.parametrize(
    "text",
    [
        CLEAN_CSV.replace("\n", "\r"),
        CLEAN_CSV.replace("\n", ",\n"),
        CLEAN_CSV.replace(",", " , "),
        CLEAN_CSV.replace("\n5,", "\n\n,,\n  \n5,") + ",,\n,,\n",
        "sep=;\n" + CLEAN_CSV.replace(",", ";").replace(".", ","),
        "Prices, 2024\nExported,2024-01-31,\n\n" + CLEAN_CSV,
        "# made by hand, twice, badly, late\n" + CLEAN_CSV,
        "```csv\n" + CLEAN_CSV + "```\n",
        CLEAN_CSV.replace("kind\n", "kind\ncm,EUR,\n"),
        "Item,Item,Label\n" + CLEAN_CSV,
        CLEAN_CSV + "Total,56,\nSource: our shop, 2024\n",
        CLEAN_CSV + "合计,56,\n",
        CLEAN_CSV + "小计,56,\n制表人：张三,,\n",
        CLEAN_CSV + ",56,\n",
        CLEAN_CSV.replace("10.5,a", "10.5, A ").replace("9.5,b", "9.5,b."),
        CLEAN_CSV.replace("3.5", "３.５"),
        CLEAN_CSV.replace("\n", ",\n").replace("kind,", "kind"),
        CLEAN_CSV.replace("a\n", "a,\n"),
        CLEAN_CSV.replace(".5", ".5 €"),
        CLEAN_CSV.replace("kind\n", "kind\n-,-,\n"),
        "".join(f"| {line.replace(',', ' | ')} |\n" for line in CLEAN_CSV.replace("d\n", "d\n--:,---,---\n").split()),
        CLEAN_CSV.encode("utf-16"),
        gzip.compress(CLEAN_CSV.encode()),
    ],
    ids=range(23),
)
def test_read_table_gives_same_frame_for_equivalent_layouts(read_text, text):
    assert_frame_equal(read_text(text), read_text(CLEAN_CSV))


def test_read_table_logs_skipped_rows_and_merged_labels(read_text, caplog):
    read_text("Prices\n" + CLEAN_CSV.replace("10.5,a", "10.5,A") + "Total,56,\n")
    assert all(
        chunk in caplog.text for chunk in ("line 1 as a title", "line 11 as a footnote or a total", "'A' as 'a'")
    )


def test_read_table_skips_average_row_only_if_it_holds_means(read_text):
    grades = "grade,price\nGood,10\nPoor,3\nGood,7\n"
    assert read_text(grades + "Average,6.7\n").height == read_text(grades + "Total,20\nAverage,6.7\n").height == 3
    assert read_text(grades + "Average,5\n").height == 4


def test_read_table_skips_unlabeled_total_with_thousands_separators(read_text, csv_backend):
    rows = "".join(f'{"ab"[n % 2]},"1,{n:03}.5"\n' for n in range(200))
    assert read_text(f'kind,price\n{rows},"220,000.0"\n').height == 200


def test_read_table_keeps_first_row_of_missing_or_invalid_cells(read_text):
    assert read_text("x,y\nNA,NA\n1,2\n3,4\n").rows() == [(None, None), (1, 2), (3, 4)]
    with pytest.raises(ValueError, match="line 2: '未测' in the column 'size'"):
        read_text(CLEAN_CSV.replace("3,3.5", "未测,未测"))


def test_read_table_keeps_sparse_data_rows(read_text):
    frame = read_text("3,,,\n" + "4,5,6,a\n" * 5 + "7,,,\n")
    assert frame["column 1"].to_list() == [3, 4, 4, 4, 4, 4, 7]


def test_read_table_line_numbers_include_blank_lines_and_quoted_newlines(read_text):
    with pytest.raises(ValueError, match="line 6: '3x' in the column 'b' is not a number"):
        read_text('a,b,c\r\n\r\n"two\r\nlines",1,0\r\nq,2,0\r\nr,3x,0\r\ns,4,0\r\n')


def test_read_table_options_override_detection(read_text):
    assert read_text("1,2\n3,4\n", header=True).columns == ["1", "2"]
    assert read_text("a,b\nc,d\n", header=False).height == 2
    assert read_text("zip,n\n01,1\n02,2\n", categorical="ZIP")["zip"].to_list() == ["01", "02"]
    assert read_text("^a$,n\n1,1\n2,2\n", categorical=0).dtypes == [pl.Categorical, pl.Int64]
    assert read_text("städte,n\nKöln,1\n".encode("cp1252"), encoding="cp1252").columns == ["städte", "n"]
    assert read_text("a^b\n1^2\n", separator="^").rows() == [(1, 2)]
    assert read_text('a "title\nx,y\n' + CLEAN_CSV + "1,2,3\n", skip=2, skip_last=1).equals(read_text(CLEAN_CSV))
    assert read_text(CLEAN_CSV + ",56,\n", skip_last=0).height == 9
    assert read_text("a,b\n-999,x\n2,?!\n", missing=["-999", "?!"]).rows() == [(None, "x"), (2, None)]
    assert read_text("a,b\n1,yes\n2,yes\n3,Yes\n", exact_labels=True)["b"].n_unique() == 2


def test_read_table_works_after_main_thread_exits(tmp_path):
    (tmp_path / "t.csv").write_text(CLEAN_CSV)
    script = (
        "import threading, nearkin\n"
        "def read_after_main():\n"
        "    threading.main_thread().join(); from nearkin.io import read; read.PARALLEL_CELL_THRESHOLD = 0\n"
        "    print(len(nearkin.read_table('t.csv')))\n"
        "threading.Thread(target=read_after_main).start()"
    )
    assert subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path, timeout=120) == b"8\n"


def test_read_table_orders_errors_from_threads(read_text, monkeypatch):
    monkeypatch.setattr(read_module, "PARALLEL_CELL_THRESHOLD", 0)
    with pytest.raises(ValueError, match=r"line 5: 'x' in the column 'a'.*\n.*line 3: 'y' in the column 'b'"):
        read_text("a,b\n1,2\n3,y\n5,6\nx,8\n")


def test_doctests_pass():
    for module in read_module, parser_module:
        failed, attempted = doctest.testmod(module)
        assert attempted and not failed


def test_read_table_detects_header_from_month_name_dates(read_text):
    assert read_text("2001-May\n2001-Jun\n2002-Jan\n").rows()[0] == (date(2001, 5, 1),)
    assert read_text("marks 1,marks 2\n5,7\n6,9\n").columns == ["marks 1", "marks 2"]


def test_read_table_reads_standard_input(monkeypatch):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BufferedReader(io.BytesIO(gzip.compress(b"a,b\n1,2\n")))))
    assert read_table("-").rows() == [(1, 2)]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "is empty"),
        ("\n \n", "is empty"),
        ("a,b\n", "no rows"),
        ("a,b\n" + "1,2\n" * 200 + "3,\0\n", "line 202 holds a NUL"),
        ("a,b\n1,2\n3,\n4,5,\n", "line 4 has 3 cells"),
        ("a,b\n1,inf\n2,3\n4,5\n", "line 2: 'inf'"),
        ("1,2,3\n5,2,1\n6,3,0\n", "header=True or header=False"),
        ("1x,2.5,7.1\n3,4.5,1.1\n5,6.5,2.2\n", "'1x' as a bad cell in column 1"),
        (CLEAN_CSV + "11,11.5\n", "line 10 has 2 cells.*column 3 is missing"),
        (CLEAN_CSV + "11\n", "line 10 has 1 cell"),
        (CLEAN_CSV.replace("4,4.5,a", '4,"4.5"x,a'), "line 3, column 2 has a quote"),
        ("a,b\n1.5,2,x\n2.5,3,y\n", "line 1 has 2 cells"),
        (CLEAN_CSV + CLEAN_CSV, "line 10: 'size' in the column 'size'"),
        (gzip.compress(CLEAN_CSV.encode())[:-9], "not a complete gzip"),
        (bytes(range(256)) * 9, "not text"),
        ("1," * 70_000 + "1\n", "the limit is 65,536"),
    ],
    ids=range(16),
)
def test_read_table_rejects_invalid_file_with_cause(read_text, text, message):
    with pytest.raises(ValueError, match=message):
        read_text(text)


def test_read_table_rejects_gzip_above_max_decompressed_bytes(read_text, monkeypatch):
    monkeypatch.setattr(source, "MAX_DECOMPRESSED_BYTES", 1000)
    with pytest.raises(ValueError, match="expands to more than"):
        read_text(gzip.compress(b"1,2\n" * 1000))


@pytest.mark.parametrize("seed", range(40))
def test_parse_regular_text_matches_parse_csv_on_corrupted_text(seed):
    rng = np.random.default_rng(seed)
    cells = ["1", "2.5", "", "a b", '"x,y"', '"q""r"', '"l\nm"', " 7"]
    text = list("\n".join(",".join(rng.choice(cells, 3)) for _ in range(12)) + "\n")
    for index in rng.integers(len(text), size=seed % 3):
        text[index] = rng.choice([",", '"', "\n", "\r", "", "\r\n"])
    text = "".join(text)
    fast = csv.parse_regular_text(text.encode(), 0, ",", [pl.String] * 3)
    assert fast is not None or seed % 3
    if fast is not None:
        fast = RawTable(source="t", format="", columns=fast[0], line_numbers=fast[1]).drop_empty_rows()
        slow = csv.parse_csv("t", text.encode(), ",", 0)
        assert (fast.get_text_rows(slice(None)), fast.line_numbers.tolist()) == (
            slow.get_text_rows(slice(None)),
            slow.line_numbers.tolist(),
        )


@pytest.mark.parametrize("row", [3, 2500])
@pytest.mark.parametrize(
    "irregular_row",
    ["5,1.5,a", "5.5,NA,A", ",,", "", "x,1,a", "5,inf,a", "5,1", "5,1,a,b", '5,"1,a', '5,"2",a', "5, 2 ,a", "5,1e,a"],
)
def test_read_table_fast_path_matches_csv_module(read_text, monkeypatch, row, irregular_row):
    def get_result_or_error():
        rows = [f"{n},{n}.25,{'ab'[n % 2]}" for n in range(3000)]
        try:
            frame = read_text("\n".join(["n,x,kind", *rows[:row], irregular_row, *rows[row:]]))
        except ValueError as error:
            return str(error)
        return frame.schema, frame.rows()

    expected = get_result_or_error()
    monkeypatch.setattr(csv, "HEAD_BYTES", 2000)
    assert get_result_or_error() == expected


@pytest.mark.parametrize("encoding", ["utf-8", "gbk", "utf-16"])
def test_iter_table_chunks_concatenates_to_read_table(tmp_path, csv_backend, monkeypatch, encoding):
    monkeypatch.setattr(source, "PREFIX_BYTES", 64)
    words = ["plain"] * 150 + ['"西瓜的颜色\n很好看"', "青绿色的西瓜", "乌黑的西瓜"] * 50
    rows = "".join(f"{n};{'1,5' if n < 9 else '1,234'};{word}\n" for n, word in enumerate(words))
    path = tmp_path / "t.csv"
    path.write_bytes(f"Title\nn;x;word\n{rows}Source: us\n".encode(encoding))
    chunks = list(iter_table_chunks(path, FileOptions(), 700))
    assert len(chunks) > 4
    concatenated = pl.concat(pl.DataFrame([chunk.parser.parse_column(index) for index in range(3)]) for chunk in chunks)
    assert_frame_equal(concatenated, read_table(path))
    assert chunks[-1].raw_table.line_numbers[-1] == 352


def test_read_table_skips_subtotals_only_if_sums_match(tmp_path, caplog):
    rows = "north,1,10\nnorth,2,20\nNorth total,3,30\nsouth,4,5\nTotal Wine,7,7\nTotal Wine,8,1\n" + "east,1,2\n" * 9
    (tmp_path / "t.csv").write_text(f"shop,a,b\n{rows}小计,9,18\nwest,5,5\n", "utf-8")
    assert read_table(tmp_path / "t.csv")["a"].to_list() == [1, 2, 4, 7, 8, *[1] * 9, 5]
    assert "line 4, 17 as a total" in caplog.text
    assert len(read_table(tmp_path / "t.csv", skip_last=0)) == 17


def test_read_table_rejects_invalid_compact_date(tmp_path):
    (tmp_path / "t.csv").write_text("day,a\n" + "".join(f"202402{day},1\n" for day in range(22, 31)))
    with pytest.raises(ValueError, match=r"line 10: '20240230'.*not a date"):
        read_table(tmp_path / "t.csv")


def test_read_table_parses_chinese_dates_with_weekday_or_time(tmp_path):
    cells = [
        "2024年1月31日 星期三",
        "2024年1月31日14时05分",
        "2024年1月31日（周三） 下午2:05",
        "2024/1/31 14点05分09秒",
    ]
    (tmp_path / "t.csv").write_text("日期,数量\n" + "".join(f"{cell},1\n" for cell in cells), "utf-8")
    times = [str(timestamp)[5:] for timestamp in read_table(tmp_path / "t.csv")["日期"]]
    assert times == ["01-31 00:00:00", "01-31 14:05:00", "01-31 14:05:00", "01-31 14:05:09"]


def test_read_table_messages_name_keywords_and_quote_input_verbatim(tmp_path, caplog):
    path = tmp_path / "t.csv"
    path.write_text("Made with --skip 2\nx,y\n1,Red\n2,red\n3,red\n")
    read_table(path)
    assert "'Made with --skip 2' (skip=0 keeps it)" in caplog.text and "(exact_labels=True keeps" in caplog.text
    path.write_text("x;y\n1,234;01/02/2024\n2,345;03/04/2024\n")
    with pytest.raises(ValueError, match=r'decimal="." or decimal=","\.\n.*date_order="dmy", "mdy" or "ymd"'):
        read_table(path)


@pytest.mark.parametrize(
    ("text", "separator"),
    [("a;b\n1,5;2\n", ";"), ('a,b\n"x;y",2\n', ","), ("1,5 2,5\n3,5 4,5\n", None), ("a,b\n1;2\n3;4\n", None)],
)
def test_find_unambiguous_separator_requires_single_candidate(text, separator):
    assert csv._find_unambiguous_separator(text) == separator


@pytest.mark.parametrize("chunk_bytes", range(200, 232, 4))
def test_iter_table_chunks_applies_skip_last_at_any_chunk_size(tmp_path, monkeypatch, chunk_bytes):
    monkeypatch.setattr(source, "PREFIX_BYTES", 16)
    (path := tmp_path / "t.csv").write_text("a,b\n" + "1,2\n" * 156 + "9,9\n" * 10)
    chunks = [*iter_table_chunks(path, FileOptions(skip_last=10), chunk_bytes)]
    assert len(chunks) > 1 and sum(len(chunk.raw_table) for chunk in chunks) == 156
