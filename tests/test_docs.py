"""The links, paths and identifiers in the documentation exist."""

import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
SOURCE = ROOT / "src" / "nearkin"
PAGES = [*sorted(ROOT.glob("*.md")), *sorted(ROOT.glob("docs/*.md"))]
DEVELOPMENT_GUIDE = ROOT / "docs" / "development.md"


def read_prose(page):
    """Return the text of `page` without its code blocks."""
    return re.sub(r"```.*?```", "", page.read_text("utf-8"), flags=re.DOTALL)


def list_anchors(page):
    """Return the anchors that GitHub generates from the headings of `page`."""
    headings = re.findall(r"^#+ (.*)", read_prose(page), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_between_pages_resolve(page):
    def is_valid_link(link):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        return target.exists() and (not anchor or anchor in list_anchors(target))

    links = re.findall(r"\]\((?!https?:)([^)\s]+)\)", read_prose(page))
    assert [link for link in links if not is_valid_link(link)] == []


def find_source_paths(text):
    """Return the Python files anywhere in `text`, and the directories in its inline code."""
    return [*re.findall(r"(?<![\w/.-])[\w/-]+\.py\b", text), *re.findall(r"`([a-z_][\w/]*/)`", text)]


def test_find_source_paths_matches_files_and_directories():
    text = "`io/` and `io/read.py`, but not `N/A` or https://example.com/a.py\n```\npython benchmarks/search.py\n```"
    assert find_source_paths(text) == ["io/read.py", "benchmarks/search.py", "io/"]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_cited_source_paths_exist(page):
    paths = find_source_paths(page.read_text("utf-8"))
    assert [path for path in paths if not ((SOURCE / path).exists() or (ROOT / path).exists())] == []


def test_development_guide_lists_every_package():
    packages = {f"{file.parent.name}/" for file in SOURCE.glob("*/__init__.py")}
    assert packages <= set(find_source_paths(read_prose(DEVELOPMENT_GUIDE)))


def test_development_guide_identifiers_are_defined_in_cited_modules():
    def is_defined(qualified_name, path):
        source = (SOURCE / path).read_text("utf-8")
        return all(re.search(rf"(def |class |^){name}\b", source, re.MULTILINE) for name in qualified_name.split("."))

    references = re.findall(r"`([\w.]+)`,?\s+in\s+`([\w/]+\.py)`", read_prose(DEVELOPMENT_GUIDE))
    assert references
    assert [reference for reference in references if not is_defined(*reference)] == []
