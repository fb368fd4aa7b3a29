"""A job's settings reach its engine, whichever generator continues the job."""

from types import SimpleNamespace

import pytest

from tests.support.servers import ROOT, echo_job
from unspool import Job
from unspool_schemas.job_fields import SETTINGS
from unspool_workers.generator.plan import Plan, make_plan
from unspool_workers.generator.stored_plan import decode_plan, encode_plan
from unspool_workers.models.base import Prompt
from unspool_workers.models.byte_model import ByteModel
from unspool_workers.params import Constraint, ReplyFormat, SamplingParams

UNUSUAL = {
    "max_tokens": 40, "min_tokens": 2, "temperature": 0.5, "top_p": 0.9, "top_k": 3, "min_p": 0.1,
    "seed": 7, "presence_penalty": 0.25, "frequency_penalty": 0.75, "repetition_penalty": 1.1,
    "logit_bias": {5: -1.5}, "thinking_token_budget": 9, "cache_salt": "salt", "explain": True,
    "extra_args": {"a": 1}, "logprobs": 0, "prompt_logprobs": 2, "ignore_eos": True,
    "stop_token_ids": [7],
}  # fmt: skip
# As an earlier version stored them, for the echo engine and for the small model. Never edit them.
OLDER_ECHO, OLDER_SMALL = (ROOT / "tests/data/older_plans.jsonl").read_bytes().splitlines()


@pytest.mark.parametrize("name", SETTINGS)
def test_a_setting_reaches_the_params_and_survives_being_stored(name):
    assert name in UNUSUAL, "Give the new setting a value in UNUSUAL."
    job, model = echo_job("Hi", reasoning_parser="qwen3", **{name: UNUSUAL[name]}), ByteModel()
    plan = make_plan(job, model)
    assert getattr(plan.params, name) == UNUSUAL[name] != getattr(SamplingParams(), name)
    assert decode_plan(encode_plan(plan), job, model, 0) == plan


@pytest.mark.parametrize("fields", [{}, {"extra_args": {}}])
def test_extra_args_are_none_when_unset_or_empty(fields):
    assert make_plan(echo_job("Hi", **fields), ByteModel()).params.extra_args is None


def test_a_plan_stored_with_empty_extra_args_is_read_as_having_none():
    stored = OLDER_ECHO.replace(b'"params":{', b'"params":{"extra_args":{},')
    assert stored != OLDER_ECHO
    assert decode_plan(stored, echo_job("Hi"), ByteModel(), 1).params.extra_args is None


def test_an_older_plan_without_its_prompt_is_read():
    job, model = echo_job("Hi", seed=7), ByteModel()
    assert decode_plan(OLDER_ECHO, job, model, 1) == make_plan(job, model)


def test_an_older_plan_is_read_with_every_setting_that_it_had():
    model = SimpleNamespace(fingerprint="0be992f55f331281095502db390fefac", context_length=8192)
    params = SamplingParams(
        max_tokens=40, min_tokens=2, temperature=0.5, top_p=0.9, top_k=3, min_p=0.1, seed=7,
        presence_penalty=0.25, frequency_penalty=0.75, repetition_penalty=1.1, logit_bias={5: -1.5},
        thinking_token_budget=9, cache_salt="salt", explain=True, extra_args={"a": 1},
        stop_token_ids=[2], constraint=Constraint(answer={"choice": ["a", "b"]}),
        reply_format=ReplyFormat(reasoning_parser="deepseek_r1"),
    )  # fmt: skip
    prompt = Prompt([1, 9690, 198, 2, 198, 1, 4093, 198, 26843, 2, 198, 1, 520, 9531, 198])
    plan = decode_plan(OLDER_SMALL, echo_job("Hi"), model, 1)
    assert plan == Plan(model.fingerprint, prompt, ["END"], params, [])


def test_each_tenant_has_its_own_part_of_the_prefix_cache():
    def salt(**fields):
        return make_plan(echo_job("x", **fields), ByteModel()).params.cache_salt

    of_a = salt(tenant="a")
    others = [
        salt(),
        salt(tenant="b"),
        salt(tenant="a", cache_salt="s"),
        salt(tenant="b", cache_salt=of_a),
    ]
    assert of_a == salt(tenant="a") and len({of_a, *others}) == 5


def test_a_raw_prompt_has_only_the_formats_that_its_job_names():
    model = ByteModel().with_overrides(reasoning_parser="deepseek_r1", tool_call_parser="hermes")
    raw, named = (Job(model="m", prompt="a<think>", reasoning_parser=n) for n in (None, "qwen3"))
    assert make_plan(raw, model).params.reply_format == ReplyFormat()
    expected = ReplyFormat(reasoning_parser="qwen3", in_reasoning=True)
    assert make_plan(named, model).params.reply_format == expected
