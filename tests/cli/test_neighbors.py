"""`nearkin neighbors` on tables and models."""

import io
import re
import sys
from pathlib import Path

import numpy as np
import polars as pl
import pytest
from approximate_cases import RECALL, K, assert_approximate, make_rows_and_queries
from search_oracle import find_nearest

from nearkin import AutoKNNRegressor, load
from nearkin.cli.commands import neighbors


@pytest.mark.parametrize("metric", ["euclidean", "manhattan", "cosine"])
@pytest.mark.parametrize("with_queries", [True, False])
def test_neighbors_matches_oracle(nearkin, metric, with_queries):
    rows, queries = np.split(np.random.default_rng(0).normal(size=(60, 3)), [50])
    rows[:, 1] = 4  # With --scale none, a constant column contributes to the distance.
    np.savetxt("rows.txt", rows)
    np.save("queries.npy", queries)
    result = pl.read_csv(
        io.StringIO(
            nearkin(f"neighbors rows.txt {'queries.npy' * with_queries} --k 3 --metric {metric} --scale none").stdout
        )
    )
    distances, indices = find_nearest(rows, queries if with_queries else None, 3, metric)
    assert result["neighbor"].to_list() == (indices.ravel() + 1).tolist()
    assert result["distance"].to_numpy() == pytest.approx(distances.ravel())
    assert result.select("query", "rank").rows()[2:4] == [(1, 3), (2, 1)]


@pytest.mark.parametrize(("metric", "distance"), [("l2", 10**0.5), ("minkowski --p 1", 4), ("cityblock", 4)])
def test_neighbors_counts_constant_column_and_unseen_category_for_metric_aliases(nearkin, metric, distance):
    Path("t.csv").write_text("size,color\n4,red\n4,blue\n")
    Path("q.csv").write_text("size,color\n7,green\n")
    stdout = nearkin(f"neighbors t.csv q.csv --k 1 --metric {metric} --scale none").stdout
    assert float(stdout.split(",")[-1]) == pytest.approx(distance)


def test_neighbors_applies_scale_and_radius_to_mixed_columns(nearkin):
    Path("t.csv").write_text("size,color\n0,red\n10,blue\n")
    Path("q.csv").write_text("Color,size\nblue,4\ngreen,0\n")
    stdout = nearkin("neighbors t.csv q.csv --scale minmax --metric manhattan --radius 1.2").stdout
    assert stdout == "query,rank,neighbor,distance\n1,1,2,0.6\n2,1,1,1.0\n"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--k 20", "above the number of other rows"),
        ("--metric taxi", "Unknown metric"),
        ("-o fruit.csv", "would be lost"),
        ("fruit.csv --row 1,red,apple", "not both"),
        ("--show taste", "no column 'taste'"),
    ],
)
def test_neighbors_reports_invalid_arguments_on_last_line(nearkin, arguments, message):
    exit_code, stdout, stderr = nearkin(f"neighbors fruit.csv {arguments}")
    assert (exit_code, stdout) == (1, "")
    assert stderr.splitlines()[-1].startswith("Error: ")
    assert message in stderr


def parse_csv_output(outcome):
    assert outcome.exit_code == 0, outcome.stderr
    return pl.read_csv(io.StringIO(outcome.stdout))


def test_neighbors_standardizes_by_default_except_with_radius(nearkin):
    rows = np.random.default_rng(0).normal(size=(40, 3)) * [1, 1000, 0.01]
    np.save("t.npy", rows)
    distances, indices = find_nearest(rows / rows.std(axis=0), None, 1, "euclidean")
    result = parse_csv_output(outcome := nearkin("neighbors t.npy --k 1"))
    assert result["neighbor"].to_list() == (indices.ravel() + 1).tolist()
    assert "standard deviations" in outcome.stderr
    assert result["distance"].to_numpy() == pytest.approx(distances.ravel())
    assert (
        len(parse_csv_output(nearkin("neighbors t.npy --radius 50")))
        == (np.linalg.norm(rows - rows[:, None], axis=2) <= 50).sum() - 40
    )


@pytest.mark.parametrize("metric", ["cosine", "hamming", "jaccard", "haversine"])
def test_neighbors_does_not_scale_for_angular_or_set_metrics(nearkin, metric):
    np.save("t.npy", np.random.default_rng(0).integers(2, size=(9, 2)) * [1, 0.5])
    arguments = f"neighbors t.npy --metric {metric}"
    assert parse_csv_output(nearkin(arguments)).equals(parse_csv_output(nearkin(f"{arguments} --scale none")))


@pytest.mark.parametrize("name", ["m.nearkin", "m.csv"])
def test_neighbors_uses_model_distance_regardless_of_suffix(nearkin, name):
    nearkin("fit fruit.csv --plain --k 3 --scale minmax --metric manhattan -o m")
    load("m").remove([0, 1]).save(name)
    result = parse_csv_output(nearkin(f"neighbors {name} --row 99,red --k 2 --cells"))
    assert result.drop("distance").rows() == [(1, 1, 3, "apple", 101, "red"), (1, 2, 5, "apple", 102, "red")]
    assert result["distance"].to_list() == pytest.approx([2 / 108, 3 / 108])
    assert parse_csv_output(nearkin(f"neighbors {name} --k 1"))["query", "neighbor"].row(0) == (3, 5)
    assert parse_csv_output(nearkin(f"neighbors {name} fruit.csv --radius 0"))["neighbor"].to_list() == [*range(3, 21)]
    assert nearkin(f"neighbors {name} --scale none").is_single_error("A model has its own")


def test_neighbors_detects_table_or_truncated_model_by_content(nearkin):
    nearkin("fit fruit.csv --plain --k 3 -o m")
    Path("cut").write_bytes(Path("m").read_bytes()[:200])
    assert nearkin("neighbors cut").is_single_error("damaged")
    Path("fruit.csv").rename("fruit.nearkin")
    assert len(parse_csv_output(nearkin("neighbors fruit.nearkin --k 1"))) == 20


def test_neighbors_includes_cells_on_request_or_in_terminal(nearkin, monkeypatch):
    arguments = "neighbors fruit.csv --ignore fruit --row 209,yellow --k 1"
    assert nearkin(arguments).stdout == "query,rank,neighbor,distance\n1,1,20,0.0\n"
    assert (
        nearkin(f"{arguments} --show FRUIT").stdout == "query,rank,neighbor,distance,neighbor fruit\n1,1,20,0.0,melon\n"
    )
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    assert nearkin(arguments).stdout.split()[-3:] == ["209", "yellow", "melon"]
    assert nearkin(arguments).stdout.splitlines()[-1].startswith("line 21 ")
    assert "melon" not in nearkin(f"{arguments} --no-cells").stdout


@pytest.mark.parametrize(("arguments", "message"), [("--k 2 --radius 1", "not both"), ("--radius -1", "0 or more")])
def test_neighbors_rejects_invalid_radius(nearkin, arguments, message):
    assert nearkin(f"neighbors fruit.csv {arguments}").is_single_error(message)


@pytest.mark.parametrize("row_count", [3, 30])
def test_neighbors_matches_on_name_column_if_only_other_column_is_id(nearkin, row_count):
    names = ["Acme Ltd", "Globex Inc", "Initech", *(f"Firm {n}" for n in range(27))][:row_count]
    pl.DataFrame({"firm_id": [f"F{n}" for n in range(row_count)], "name": names}).write_csv("firms.csv")
    result = parse_csv_output(nearkin("neighbors firms.csv --k 1 --row", "name=INC. GLOBX"))
    assert result["neighbor id", "neighbor name"].rows() == [("F1", "Globex Inc")]


@pytest.mark.parametrize("queries", ["q.csv", "--row Name=fitrm17", "--row name=fitrm17,city=S"])
def test_neighbors_uses_only_columns_present_in_queries(nearkin, queries):
    Path("t.csv").write_text("id,name,city,staff\n" + "\n".join(f"F{n},firm{n},{'NS'[n % 2]},{n}" for n in range(30)))
    Path("q.csv").write_text("name\nfitrm17\n")
    outcome = nearkin(f"neighbors t.csv {queries} --k 1")
    assert pl.read_csv(io.StringIO(outcome.stdout))["neighbor id", "neighbor name"].rows() == [("F17", "firm17")]
    assert "staff, which the queries lack" in outcome.stderr
    assert "lacks the column 'staff'" in nearkin("neighbors t.csv --row city=N,stafff=3").stderr


@pytest.mark.parametrize("arguments", ["rows.npy", "rows.npy queries.npy", "rows.nearkin queries.npy"])
def test_neighbors_meets_and_reports_target_recall(nearkin, arguments, monkeypatch):
    rows, queries = make_rows_and_queries()
    np.save("rows.npy", rows)
    np.save("queries.npy", queries)
    if "nearkin" in arguments:
        AutoKNNRegressor(plain=True, k=K, scale="none").fit(rows, rows[:, 0]).save("rows.nearkin")
    monkeypatch.setattr(neighbors, "NEIGHBORS_PER_BATCH", 700 * K)
    outcome = nearkin(f"neighbors {arguments} --k {K} --recall {RECALL}")
    result = pl.read_csv(io.StringIO(outcome.stdout))
    distances, indices = (result[name].to_numpy().reshape(-1, K) for name in ("distance", "neighbor"))
    recall = assert_approximate(distances, indices - 1, "queries" not in arguments)
    assert float(re.search(r"Recall: +([\d.]+), measured", outcome.stderr)[1]) == pytest.approx(recall, abs=0.02)


@pytest.mark.parametrize("arguments", ["--k 2", "--radius 1", "--row 103,red,apple"])
def test_neighbors_stays_exact_with_recall_on_small_table(nearkin, arguments):
    exact, approximate = (
        nearkin(f"neighbors fruit.csv {arguments}"),
        nearkin(f"neighbors fruit.csv {arguments} --recall 0.5"),
    )
    assert approximate.stdout == exact.stdout
    assert "Recall:     1, since" in approximate.stderr
    assert "Recall" not in exact.stderr


@pytest.mark.parametrize("recall", ["0", "95", "nan"])
def test_neighbors_rejects_invalid_recall(nearkin, recall):
    assert nearkin(f"neighbors fruit.csv --recall {recall}").is_single_error("--recall must be above 0 and at most 1")
