import re

import pytest
from markdown_it import MarkdownIt

from support.system import PROJECT

PAGES = sorted([*PROJECT.glob("*.md"), *PROJECT.glob("docs/**/*.md")])


def list_anchors(page):
    tokens = MarkdownIt().parse(page.read_text())
    headings = (tokens[index + 1].content for index, token in enumerate(tokens) if token.type == "heading_open")
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_relative_links_resolve(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in list_anchors(target), f"{path}#{anchor}"


@pytest.mark.parametrize("page", [page for page in PAGES if page.name != "CHANGELOG.md"], ids=lambda page: page.name)
def test_quoted_source_paths_exist(page):
    paths = re.findall(r"`((?:nerp|flows|tasks|prompts|tests|benchmarks)/[\w/]+(?:\.\w+|/))`", page.read_text())
    assert [path for path in paths if not (PROJECT / path).exists()] == []
