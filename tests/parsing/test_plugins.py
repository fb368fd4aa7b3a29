"""An installed package's rows count as the table's own do, and a bad one is named."""

import pytest

from tests.support.call_writers import make
from tests.support.corpus import parse
from tests.support.plugins import write_package
from unspool.parsing import JsonObject, Parser
from unspool.parsing.formats import detect_formats, find_formats, load_plugins
from unspool.parsing.plugins import BadPlugin

ROWS = """
from unspool.parsing import JsonObject, ReasoningFormat, Signature

THOUGHTS = ReasoningFormat(
    opener="<muse>", closer="</muse>", aliases=("ponder",), signatures=(Signature(model="^acme/"),)
)
CALLS = JsonObject(
    opener="<act>", closer="</act>", aliases=("act",), signatures=(Signature(template="<act>"),)
)
PLAIN = JsonObject(opener="<do>")
GREEDY = JsonObject(aliases=("qwen3_json",))
NO_COMMA = JsonObject(aliases=("act"))
BAD_REGEX = JsonObject(signatures=(Signature(template="[ACT"),))
"""
TOOLS, REASONING = "[unspool.tool_formats]\n", "[unspool.reasoning_formats]\n"
GOOD = f"{REASONING}acme = acme:THOUGHTS\n{TOOLS}acme = acme:CALLS"
HERMES = '<tool_call>{"name": {{ name }}, "arguments": {{ arguments }}}'


def test_a_plugin_reads_a_reply_and_is_listed_among_the_formats(install):
    install("acme", GOOD, ROWS)
    assert isinstance(find_formats(None, "acme")[1], JsonObject)
    text = 'A</muse>B<act>{"name": "g"}</act>'
    result = parse(make("acme", "acme"), [text])
    assert parse(make("acme", "acme"), text) == result
    assert (result.reasoning, result.content) == ("A", "B")
    assert [(c.name, c.arguments, c.complete) for c in result.tool_calls] == [("g", "{}", True)]
    with pytest.raises(ValueError, match="acme, apertus"):
        Parser(None, "unknown")


def test_a_plugin_is_found_by_its_alias(install):
    install("acme", GOOD, ROWS)
    reasoning, calls = find_formats("ponder", "act")
    assert (reasoning.aliases, calls.opener) == (("ponder",), "<act>")


def test_a_plugin_is_detected_by_its_signature_ahead_of_the_table(install):
    install("acme", GOOD, ROWS)
    assert detect_formats("acme/one any", "<act>" + HERMES, lambda **_: "") == ("acme", "acme")
    assert detect_formats("/m any", HERMES, lambda **_: "") == (None, "hermes")


@pytest.mark.parametrize(
    ("group", "line", "words"),
    [
        (
            TOOLS,
            "hermes = acme:PLAIN",
            "taken by the built-in format `hermes`. Choose another name",
        ),
        (TOOLS, "qwen3_xml = acme:PLAIN", "taken by the built-in format `qwen3_coder`"),
        (TOOLS, "none = acme:PLAIN", "taken by the choice of no format"),
        (TOOLS, "mine = acme:GREEDY", "alias `qwen3_json`, which is taken by the built-in format"),
        (TOOLS, "mine = acme:JsonObject", "names a class. Point it at an instance"),
        (TOOLS, "mine = acme:THOUGHTS", "not a tool format, but of type ReasoningFormat"),
        (TOOLS, "mine = acme", "not a tool format, but of type module"),
        (TOOLS, "mine = acme:MISSING", "cannot be loaded: AttributeError"),
        (TOOLS, "mine = acme:NO_COMMA", "bad `aliases`. Give a tuple of str"),
        (TOOLS, "mine = acme:BAD_REGEX", "bad regex in a signature"),
        (REASONING, "qwen3 = acme:THOUGHTS", "taken by the built-in format `qwen3`"),
        (REASONING, "mine = nowhere:ROW", "cannot be loaded: ModuleNotFoundError"),
    ],
)
def test_a_bad_plugin_is_named_with_its_package_and_the_cure(install, group, line, words):
    install("acme", group + line, ROWS)
    with pytest.raises(BadPlugin) as error:
        load_plugins()
    assert f"`{line}` in {group.strip()} of the package acme 1.0" in str(error.value)
    assert words in str(error.value)


@pytest.mark.parametrize("name", ["acme", "act"])
def test_two_plugins_that_share_a_name_or_an_alias_are_both_named(install, name):
    install("acme", GOOD, ROWS)
    install("rival", f"{TOOLS}{name} = rival:PLAIN", ROWS)
    with pytest.raises(BadPlugin, match=f"`{name}`, which is taken by the plug-in") as error:
        load_plugins()
    assert "package acme 1.0" in str(error.value) and "package rival 1.0" in str(error.value)


def test_the_library_names_a_bad_plugin_once_it_needs_the_plugins(install):
    install("acme", GOOD, "raise SystemExit('out of order')")
    assert find_formats(None, "qwen3_json")[1].opener == "<tool_call>"
    with pytest.raises(BadPlugin, match="out of order"):
        Parser(None, "acme")


@pytest.mark.parametrize(
    "command",
    [
        "generator echo --engine echo",
        "parser",
        "serve echo --engine echo --port 0",
        "run Hi --engine echo",
        "parse",
    ],
)
def test_a_command_does_not_start_beside_a_bad_plugin(processes, tmp_path, command):
    write_package(tmp_path, "acme", f"{TOOLS}hermes = acme:PLAIN", ROWS)
    ended = processes.run(*command.split(), stdin="", PYTHONPATH=str(tmp_path))
    assert (ended.returncode, ended.stdout) == (1, "")
    assert ended.stderr == (
        "Error: The format plug-in `hermes = acme:PLAIN` in [unspool.tool_formats] of the package "
        "acme 1.0 has the name `hermes`, which is taken by the built-in format `hermes`. Choose "
        "another name, or uninstall the package.\n"
    )
