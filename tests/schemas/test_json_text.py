"""JSON from outside is refused before it is decoded, if it has too many values."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.jobs import encode_job
from tests.support.servers import echo_job
from unspool import InvalidJob
from unspool_schemas import json_text
from unspool_schemas.limits import MAX_VALUES

TRICKY = st.text(alphabet='\\",[{a', max_size=12)


@pytest.mark.parametrize("item", [b"0", b"[]", b'""', b"[" * 50 + b"]" * 50])
def test_too_many_values_are_refused_undecoded(item):
    count = MAX_VALUES // max(item.count(b"["), 1) + 2
    with pytest.raises(InvalidJob, match="200,000 JSON values"):
        json_text.read_json(b"[" + b",".join([item] * count) + b" and then no JSON")


@settings(derandomize=True, max_examples=300, database=None)
@given(st.lists(TRICKY, min_size=2, max_size=6), st.integers(1, 7))
def test_commas_count_only_outside_strings_wherever_a_chunk_ends(texts, chunk_length):
    data = json.dumps(texts)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(json_text, "_CHUNK_LENGTH", chunk_length)
        assert not json_text.has_more_values_than(len(texts) - 1, data)
        assert json_text.has_more_values_than(len(texts) - 2, data)


def test_a_long_text_full_of_punctuation_is_one_value():
    text = '{"a": [1, "\\"]}, ' * MAX_VALUES
    assert json_text.read_json(json.dumps([text])) == [text]


def test_a_job_from_python_has_the_same_limit():
    assert encode_job(echo_job("Hi", extra_args={"a": [0] * (MAX_VALUES - 100)}))
    with pytest.raises(InvalidJob, match="200,000 JSON values"):
        encode_job(echo_job("Hi", extra_args={"a": [[0]] * (MAX_VALUES // 2)}))


def test_a_number_that_would_be_slow_to_convert_is_refused():
    assert json_text.read_json("-" + "9" * 300) == 1 - 10**300
    with pytest.raises(ValueError, match="300 digits"):
        json_text.read_json("1" + "0" * 300)
    with pytest.raises(InvalidJob, match=r"300 digits - at `\$.extra_args.a`"):
        encode_job(echo_job("Hi", extra_args={"a": 10**300}))
