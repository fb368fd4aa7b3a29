"""Each case in tests/data/cases.jsonl reads the same however its text arrives."""

import random

import pytest

from tests.support.corpus import CASES, cut, parse, parser_for, summary, typed


@pytest.mark.parametrize("case", CASES, ids=lambda case: case["id"])
def test_a_case_gives_the_expected_result_in_every_cutting(case):
    text, reason = case["output"], case["finish_reason"]
    whole = parse(parser_for(case), [text], reason)
    assert summary(whole) == typed(case["expected"])

    rng = random.Random(case["id"])
    in_two = [cut(text, [point]) for point in range(len(text))]
    at_random = [cut(text, rng.choices(range(999), k=rng.randint(2, 60))) for _ in range(30)]
    for pieces in [list(text), *in_two, *at_random]:
        assert parse(parser_for(case), pieces, reason) == whole, pieces


@pytest.mark.parametrize("case", CASES, ids=lambda case: case["id"])
def test_a_case_cut_off_anywhere_reads_the_same_whole_and_by_character(case):
    for end in range(len(case["output"])):
        text = case["output"][:end]
        for reason in ("stop", "length"):
            assert parse(parser_for(case), text, reason) == parse(parser_for(case), [text], reason)
