"""The docs' links lead somewhere, and their lists are complete."""

import re

import pytest

from tests.support.servers import ROOT
from unspool import Job
from unspool_schemas.openai import _HARMLESS_VALUES, _IGNORED

PAGES = [*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_link_to_a_file_or_a_heading_leads_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!\w+:)([^)#\s]*)#?([^)\s]*)\)", page.read_text("utf-8")):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text("utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", h.lower()).replace(" ", "-") for h in headings]


def test_the_readme_lists_every_page():
    readme = (ROOT / "README.md").read_text("utf-8")
    pages = [str(page.relative_to(ROOT)) for page in ROOT.glob("docs/**/*.md")]
    assert [page for page in pages if page not in readme] == []


def test_the_job_docs_name_every_field_of_a_request():
    text = (ROOT / "docs/jobs.md").read_text("utf-8")
    names = (*Job.__struct_fields__, *_IGNORED, *_HARMLESS_VALUES)
    assert [name for name in names if f"`{name}`" not in text] == []
