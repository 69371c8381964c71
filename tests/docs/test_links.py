"""Every relative link in the manual, and every page that the code names, leads somewhere."""

import re

import pytest

from tests.docs.pages import FENCED, ROOT

PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md"), *ROOT.glob("launch/*.md")])


def prose(page):
    return FENCED.sub("", page.read_text("utf-8"))


def anchors(page):
    """The anchors that GitHub gives a page's headings."""
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def resolves(link, start):
    path, _, anchor = link.partition("#")
    target = start.parent / path if path else start
    return target.exists() and (not anchor or anchor in anchors(target))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_links_and_their_anchors_resolve(page):
    links = re.findall(r"\]\((?!https?://)([^)]+)\)", prose(page))
    assert [link for link in links if not resolves(link, page)] == []


def test_the_readme_links_every_page():
    linked = {ROOT / link for link in re.findall(r"\]\(([^)#]+)", prose(ROOT / "README.md"))}
    assert set(PAGES) - linked == {ROOT / "README.md"}


def test_pages_that_the_code_names_exist():
    folders, suffixes = (
        ("swe17_jax", "experiments", "examples", "launch"),
        (".py", ".flags", ".yaml", ".ipynb"),
    )
    files = [path for name in folders for path in (ROOT / name).rglob("*") if path.suffix in suffixes]
    pattern = re.compile(r"\b(?:docs|launch)/[\w/-]+\.md(?:#[\w-]+)?")
    named = [(path, link) for path in files for link in pattern.findall(path.read_text("utf-8"))]
    assert named
    assert [(path, link) for path, link in named if not resolves(link, ROOT / "README.md")] == []
