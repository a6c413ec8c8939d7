import datetime as dt
import re
from xml.etree import ElementTree

import numpy as np
import polars as pl
import pytest

from nearkin import AutoKNNClassifier, AutoKNNRegressor

FIXED_OPTIONS = {"plain": True, "k": 3, "metric": "euclidean", "scale": "minmax", "weights": "distance"}
MARKUP_TEXT = '</td><script>alert("&")</script>\u202e'
ROW_NUMBERS = np.arange(40)


def parse_section(renderable):
    return ElementTree.fromstring(re.search("<section.*?</section>", renderable._repr_html_(), re.DOTALL)[0])


def get_text(element):
    return " ".join("".join(element.itertext()).split())


def test_html_table_and_plot_match_the_explanation():
    X = pl.DataFrame({"size": ROW_NUMBERS * 10.0, "color": ["red", "blue"] * 20})
    model, query = AutoKNNRegressor(**FIXED_OPTIONS).fit(X, ROW_NUMBERS**2), [[104, "green"]]
    page = parse_section(model.explain(query))
    rows = {get_text(row[0]): [*map(get_text, row[1:])] for row in page.iter("tr")}
    assert rows[""] == ["this case", "(1) row 10", "(2) row 11", "(3) row 9"]
    assert rows["size"] == ["104", "100", "110", "90"] and rows["target"] == ["?", "100", "121", "81"]
    assert [*map(get_text, page.iter("mark"))] == ["red", "blue", "blue"]
    interval = re.search(r"Likely range: (\S+) to (\S+)\.", get_text(page)).groups()
    assert [*map(float, interval)] == pytest.approx(model.predict_interval(query)[0], abs=0.5)

    x, y = np.array([(float(marker.get("cx")), float(marker.get("cy"))) for marker in page.iter("circle")])[::-1].T
    query_marker = re.match(r"M(\S+) ([\d.]+)", page.findall("svg/path")[-1].get("d"))
    assert np.polyval(np.polyfit(x, [100, 110, 90], 1), float(query_marker[1])) == pytest.approx(104, abs=0.1)
    assert np.polyval(np.polyfit(y, [100, 121, 81], 1), float(query_marker[2])) == pytest.approx(
        model.predict(query)[0], abs=0.1
    )


def test_html_escapes_user_text():
    X = pl.DataFrame(
        {
            MARKUP_TEXT: ROW_NUMBERS * 1.5,
            "kind": [MARKUP_TEXT, "b"] * 20,
            "id": [f"{MARKUP_TEXT}{n}" for n in ROW_NUMBERS],
        }
    )
    model = AutoKNNClassifier(**FIXED_OPTIONS).fit(X, pl.Series(MARKUP_TEXT + "y", [MARKUP_TEXT] * 20 + ["b"] * 20))
    page = parse_section(model.explain(X[:1])[0])
    assert page.find(".//script") is None and "\u202e" not in get_text(page)
    assert f"Shortlist: {MARKUP_TEXT[:-1]}" in get_text(page) and f"(1) {MARKUP_TEXT[:-1]}\\u202e0" in get_text(page)


@pytest.mark.parametrize("estimator_type", [AutoKNNClassifier, AutoKNNRegressor])
@pytest.mark.parametrize(
    "values",
    [
        [*"abcd"] * 10,
        [None, 1e140, -1e140, 0.0] * 10,
        [None, 1e-320, 0.0, 0.0] * 10,
        [dt.date(2024, 1, 1) + dt.timedelta(int(n)) for n in ROW_NUMBERS],
        [1.0, 2.0, 4.0],
    ],
)
def test_html_plot_markers_stay_inside_the_view_box(estimator_type, values):
    X = pl.DataFrame({"x": values})
    for explanation in (
        estimator_type(**FIXED_OPTIONS | {"weights": "uniform"}).fit(X, ROW_NUMBERS[: len(X)] % 2).explain(X[:2])
    ):
        svg = parse_section(explanation).find("svg")
        _, _, width, height = map(float, svg.get("viewBox").split())
        markers = [(float(marker.get("cx")), float(marker.get("cy"))) for marker in svg.iter("circle")]
        assert markers and all(0 < x < width and 0 < y < height for x, y in markers)
        assert "nan" not in ElementTree.tostring(svg, "unicode")


def test_repr_html_shows_only_the_first_ten_explanations():
    html = (
        AutoKNNRegressor(**FIXED_OPTIONS)
        .fit(ROW_NUMBERS[:, None], ROW_NUMBERS)
        .explain(ROW_NUMBERS[:, None])
        ._repr_html_()
    )
    assert html.count("<section") == 10 and "And 30 more" in html


def test_text_and_html_state_the_decision_threshold():
    model = AutoKNNClassifier(**FIXED_OPTIONS, positive="bad", threshold=0.1).fit(
        ROW_NUMBERS[:, None], np.where(ROW_NUMBERS % 5, "ok", "bad")
    )
    (explanation,) = model.explain([[5.7]])
    assert explanation.prediction == "bad" and explanation.probabilities["bad"] < 0.5
    assert "at least 10%" in str(explanation) and "at least 10%" in get_text(parse_section(explanation))
