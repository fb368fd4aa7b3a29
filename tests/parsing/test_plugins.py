"""An installed package's rows count as the table's own do."""

import sys

import pytest

from unspool.parsing.formats import TOOL_FORMATS, detect_formats, find_formats

ROWS = """
from unspool.parsing import JsonObject, ReasoningFormat
from unspool.parsing.row import Signature

THOUGHTS = ReasoningFormat(aliases=("muse",), signatures=(Signature(model="^acme/"),))
CALLS = JsonObject(
    opener="<act>",
    closer="</act>",
    aliases=("act", "qwen3_json"),
    signatures=(Signature(template="<act>"),),
)
"""
ENTRY_POINTS = """
[unspool.reasoning_formats]
broken = acme_broken:ROW
acme = acme_formats:THOUGHTS
[unspool.tool_formats]
broken = acme_broken:ROW
acme = acme_formats:CALLS
no_row = acme_formats
"""
HERMES = '<tool_call>{"name": {{ name }}, "arguments": {{ arguments }}}'


@pytest.fixture(autouse=True)
def plugins(tmp_path, monkeypatch):
    (tmp_path / "acme_formats.py").write_text(ROWS)
    (tmp_path / "acme_broken.py").write_text("raise RuntimeError('out of order')")
    (info := tmp_path / "acme-1.dist-info").mkdir()
    (info / "METADATA").write_text("Name: acme\nVersion: 1\n")
    (info / "entry_points.txt").write_text(ENTRY_POINTS)
    monkeypatch.syspath_prepend(tmp_path)
    find_formats.cache_clear()
    yield
    find_formats.cache_clear()
    sys.modules.pop("acme_formats", None)


def detect(model, template):
    return detect_formats(model, template, lambda **switches: "")


def test_a_plugin_is_found_by_its_alias_unless_the_table_has_that_alias():
    assert find_formats("muse", "act") == find_formats("acme", "acme")
    assert find_formats(None, "qwen3_json")[1] is TOOL_FORMATS["hermes"]


def test_a_plugin_is_detected_by_its_signature_ahead_of_the_table():
    assert detect("acme/one any", "<act>" + HERMES) == ("acme", "acme")


def test_a_broken_plugin_fails_only_those_who_name_it():
    assert detect("/m any", HERMES) == (None, "hermes")
    with pytest.raises(RuntimeError, match="out of order"):
        find_formats(None, "broken")
