"""The --place option: latitude and longitude columns."""

import io
from pathlib import Path

import numpy as np
import polars as pl
import pytest

from nearkin import load

CITIES = "city,lon,lat,people\nSuva,178.44,-18.14,93970\nApia,-171.77,-13.83,37708\nParis,2.35,48.86,2102650\n"


def compute_distance_km(a, b):
    """Return the great-circle distance between the (latitude, longitude) pairs, by the spherical law of cosines."""
    (lat_a, lon_a), (lat_b, lon_b) = np.radians([a, b])
    return 6371.0088 * np.arccos(np.sin(lat_a) * np.sin(lat_b) + np.cos(lat_a) * np.cos(lat_b) * np.cos(lon_a - lon_b))


def test_neighbors_measures_kilometers_across_antimeridian(nearkin):
    Path("t.csv").write_text(CITIES)
    expected_km = compute_distance_km((-18.14, 178.44), (-13.83, -171.77))
    result = pl.read_csv(io.StringIO(nearkin("neighbors t.csv --place LAT,lon --k 1").stdout))
    assert result["neighbor"].to_list() == [2, 1, 2]
    assert result["distance"][0] == pytest.approx(expected_km)
    for radius, neighbor_count in (expected_km + 1, 2), (expected_km - 1, 0):
        assert nearkin(f"neighbors t.csv --place lat,lon --radius {radius}").stdout.count("\n") == 1 + neighbor_count


@pytest.mark.parametrize("options", ["", "--plain --k 1 --scale none", "--plain --k 1 --scale quantile"])
def test_saved_model_predicts_across_antimeridian(nearkin, options):
    rng = np.random.default_rng(0)
    longitudes = np.concatenate([rng.uniform(178, 180, 40), rng.uniform(-170, -168, 40)])
    latitudes = [None, *rng.uniform(-1, 1, 79)]
    pl.DataFrame({"lat": latitudes, "lon": longitudes, "side": ["west"] * 40 + ["east"] * 40}).write_csv("t.csv")
    assert "Places:     lat, lon" in nearkin(f"fit t.csv --place lat,lon {options}").stdout
    assert nearkin("predict t.nearkin --row 0,-179.9").stdout.split()[-1] == "west"
    assert [*load("t.nearkin").predict([[0, 180.1], [0, 191]])] == ["west", "east"]
    assert '"lon": 179.' in nearkin("explain t.nearkin --row 0,-179.9 --json").stdout
    assert nearkin("predict t.nearkin --row 95,0").is_single_error("a latitude lies between -90 and 90")
    assert nearkin("report t.nearkin").exit_code == 0


def test_neighbors_with_place_does_not_suggest_use_option(nearkin):
    Path("t.csv").write_text(CITIES)
    *_, stderr = nearkin("neighbors t.csv --place lat,lon")
    assert "no other column counts" in stderr
    assert "--use" not in stderr


def fit_near_antimeridian(nearkin):
    values = np.random.default_rng(0).uniform([-21, 181, 0, 0], [-20, 182, 1, 1], (60, 4))
    pl.DataFrame(values, ["lat", "lon", "size", "depth"]).write_csv("t.csv")
    return nearkin("fit t.csv --place lat,lon --plain --k 3 --report t.html")


def test_report_plots_location_with_other_numeric_columns(nearkin):
    assert fit_near_antimeridian(nearkin).exit_code == 0
    assert "Regression surface" in Path("t.html").read_text(encoding="utf-8")


def test_explain_treats_equivalent_longitudes_equally(nearkin):
    fit_near_antimeridian(nearkin)
    east, west, out_of_range = load("t.nearkin").explain([[-20.5, lon, 0.5] for lon in (181.5, -178.5, -170)])
    assert not east.far
    assert not west.far
    assert out_of_range.outside == ["lon"]
    assert east.frame()["unlike"].to_list() == west.frame()["unlike"].to_list()


def test_fit_scales_longitude_by_latitude(nearkin):
    Path("t.csv").write_text("lat,lon,way\n70,12,east\n71,10,north\n")
    nearkin("fit t.csv --place lat,lon --plain --k 1 --scale standard --metric euclidean --weights uniform")
    assert [*load("t.nearkin").predict([[70, 10]])] == ["east"]


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("neighbors t.csv --place lon,lat", "the latitude is named first"),
        ("neighbors t.csv --place lat", "--place takes two columns"),
        ("neighbors t.csv --place city,lon", "'city' is not one"),
        ("neighbors t.csv --place lat,lon --metric cosine", "no metric or scale"),
        ("neighbors t.csv --ignore city --ignore people --metric haversine", "--place"),
        ("fit t.csv --place lat,lon --target lon", "'lon' cannot be part of a place"),
    ],
)
def test_commands_reject_invalid_place_option(nearkin, command, message):
    Path("t.csv").write_text(CITIES)
    exit_code, _, stderr = nearkin(command)
    assert exit_code == 1
    assert message in stderr.splitlines()[-1]
