"""A job goes on under a parser with other rules. Two formats stand for the old and the new."""

import pytest

from tests.support.call_writers import WRITERS, make, tool
from tests.support.corpus import check_events, fold
from unspool_schemas import Content
from unspool_workers.parser.reconciler import Reconciler

CALLS = [("f", {"a": "xyz", "n": 7}), ("g", {})]
TYPED = [tool("f", {"n": {"type": "integer"}})]


def upgraded(old, new, text, at):
    """All that is published, if the new parser takes over after `at` characters."""
    published = [event for character in text[:at] for event in old.feed(character)]
    reconciler = Reconciler(published)
    reconciler.replay(new.feed(text[:at]))
    for character in text[at:]:
        published += reconciler.continue_with(new.feed(character))
    published += reconciler.continue_with(new.finish())
    check_events(published)
    return fold(published)


@pytest.mark.parametrize("format", ["hermes", "qwen3_coder", "mistral"])
def test_where_the_rules_agree_nothing_is_lost_or_repeated(format):
    text = "Hm, so.</think>One " + WRITERS[format](CALLS) + " two."
    whole = upgraded(make("qwen3", format), make("qwen3", format), text, 0)
    assert (whole.content, len(whole.tool_calls)) == ("One  two.", 2)
    for at in range(len(text)):
        assert upgraded(make("qwen3", format), make("qwen3", format), text, at) == whole


def test_a_value_that_was_published_in_the_old_reading_stands():
    text = WRITERS["glm47"]([("f", {"n": 7, "a": "xyz"})])
    result = upgraded(make(None, "glm47"), make(None, "glm47", TYPED), text, text.index("yz"))
    assert [call.arguments for call in result.tool_calls] == ['{"n": "7", "a": "xyz"}']
    assert result.finish_reason == "tool_calls"


def test_calls_that_went_out_as_content_are_still_delivered_as_calls():
    text = "One " + WRITERS["hermes"](CALLS) + " two."
    at = text.index("xyz")
    result = upgraded(make(None, "mistral"), make(None, "hermes"), text, at)
    assert result.content == text[:at] + "  two."
    assert [(call.name, call.complete) for call in result.tool_calls] == [("f", True), ("g", True)]


def test_a_published_call_that_the_new_rules_do_not_see_keeps_its_index_and_id():
    text = WRITERS["mistral"](CALLS[1:]) + WRITERS["hermes"](CALLS[:1])
    result = upgraded(make(None, "mistral"), make(None, "hermes"), text, text.index("<tool"))
    assert [call.name for call in result.tool_calls] == ["g", "f"]
    assert len({call.id for call in result.tool_calls}) == 2


def test_text_that_the_old_parser_held_back_goes_out_with_the_next_entry():
    reconciler = Reconciler([Content("One")])
    reconciler.replay([Content("One <")])
    assert reconciler.continue_with([Content("b>")]) == [Content(" <"), Content("b>")]
