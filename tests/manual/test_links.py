"""Links into the manual, and out of it, lead somewhere."""

import re

import pytest

from tests.manual.pages import PAGES, README, prose, read
from tests.support.paths import ROOT


def anchors(page):
    headings = re.findall(r"^#+ (.*)", prose(read(page)), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def broken_links(page):
    for link in re.findall(r"\]\((?!https?:)([^)]+)\)", prose(read(page))):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        if not target.exists() or (anchor and anchor not in anchors(target)):
            yield link


def missing_pages(text):
    names = re.findall(r"\bdocs/[\w-]+\.md", text)
    return [name for name in names if not (ROOT / name).exists()]


@pytest.mark.parametrize("page", [README, *PAGES], ids=lambda page: page.stem)
def test_links_resolve(page):
    assert list(broken_links(page)) == []


def test_the_index_lists_each_page_once():
    index = read(README).partition("\n## Manual\n")[2]
    assert sorted(re.findall(r"\(docs/([^)]+)\)", index)) == sorted(page.name for page in PAGES)


def test_the_sources_name_only_pages_that_exist():
    patterns = ["clmlc/**/*.py", "runtime/**/*.[ch]", "runtime/**/*.md"]
    files = [file for pattern in patterns for file in ROOT.glob(pattern)]
    assert [(file, name) for file in files for name in missing_pages(read(file))] == []


def test_what_leads_nowhere_is_found(tmp_path):
    page = tmp_path / "a.md"
    page.write_text("# 1. `A.b`\n[](#1-ab) [](a.md) [](#b) [](a.md#c) [](d.md)")
    assert list(broken_links(page)) == ["#b", "a.md#c", "d.md"]
    assert missing_pages("See docs/usage.md and docs/gone.md.") == ["docs/gone.md"]
