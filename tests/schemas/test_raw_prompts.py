"""What a job with a raw prompt may hold."""

import pytest

from tests.support.pictures import text, user
from unspool import InvalidJob, Job
from unspool_schemas.job import checked_job


@pytest.mark.parametrize(
    ("sent", "count"),
    [
        ({"logprobs": False}, None),
        ({"logprobs": True}, 0),
        ({"logprobs": 0}, 0),
        ({"logprobs": True, "top_logprobs": 3}, 3),
    ],
)
def test_both_spellings_of_logprobs_give_a_count(sent, count):
    assert Job.from_openai({"model": "m", "prompt": "a"} | sent).logprobs == count


@pytest.mark.parametrize(
    ("fields", "said"),
    [
        ({"prompt": ""}, "must not be empty"),
        ({"prompt": []}, "must not be empty"),
        ({"prompt": [-1]}, "prompt"),
        ({"messages": [user(text("a"))]}, "not both"),
        ({"continue_final_message": True}, "chat template"),
        ({"tools": [{"type": "function", "function": {"name": "f"}}]}, "`tools` is for"),
        ({"max_tokens": 0}, "prompt_logprobs"),
        ({"max_tokens": 0, "prompt_logprobs": 0, "min_tokens": 1}, "min_tokens"),
        ({"logprobs": 21}, "logprobs"),
    ],
)
def test_a_bad_raw_prompt_is_refused(fields, said):
    with pytest.raises(InvalidJob, match=said):
        checked_job(Job(**{"model": "m", "prompt": "a"} | fields))
