"""An engine refuses, by name, every setting that it does not list."""

import pytest

from unspool_schemas.job_fields import SETTINGS
from unspool_workers.engines.echo import EchoEngine
from unspool_workers.engines.options import ENGINES
from unspool_workers.engines.support import Support
from unspool_workers.engines.upstream.bodies import support_over_http
from unspool_workers.models.byte_model import ByteModel
from unspool_workers.params import SamplingParams
from unspool_workers.runtime.errors import JobFailure

NAMES = [*SETTINGS, "constraint"]
NEED_TORCH = ("torch", "vllm")


def torch_support():
    from unspool_workers.engines.torch.engine import TorchEngine

    return TorchEngine.support


def vllm_support():
    from unspool_workers.engines.vllm.routing import support_with

    return support_with(None)


SUPPORT_OF = {
    "echo": lambda: EchoEngine.support,
    "openai": lambda: support_over_http(ByteModel.tokenizer),
    "torch": torch_support,
    "vllm": vllm_support,
}
every_engine = pytest.mark.parametrize(
    "engine",
    [pytest.param(name, marks=pytest.mark.model if name in NEED_TORCH else ()) for name in ENGINES],
)


@pytest.mark.parametrize("name", NAMES)
def test_an_unlisted_setting_is_refused_by_name_unless_it_has_its_default(name):
    asking = SamplingParams(**{name: object()})
    Support(settings={name}, refusal="No {}.").check(asking)
    lacking = Support(settings=set(NAMES) - {name}, refusal="No {}.")
    lacking.check(SamplingParams())
    with pytest.raises(JobFailure) as refusal:
        lacking.check(asking)
    assert (refusal.value.code, str(refusal.value)) == ("invalid_request", f"No `{name}`.")


def test_a_value_past_a_limit_is_refused_in_the_limits_words():
    limits = {"a wide `top_k`": lambda params: params.top_k > 5}
    support = Support(settings={"top_k"}, limits=limits, refusal="Cannot apply {}.")
    support.check(SamplingParams(top_k=5))
    with pytest.raises(JobFailure, match="Cannot apply a wide `top_k`"):
        support.check(SamplingParams(top_k=6))


@every_engine
def test_an_engine_lists_only_real_settings(engine):
    assert set(SUPPORT_OF[engine]().settings) <= set(NAMES)


@every_engine
def test_extra_args_are_refused_until_something_reads_them(engine):
    support, asking = SUPPORT_OF[engine](), SamplingParams(extra_args={"ban": 1})
    support.check(SamplingParams(extra_args={}))
    support.with_extra_args().check(asking)
    with pytest.raises(JobFailure, match=r"no logits processor.*--logits-processors") as refusal:
        support.check(asking)
    assert refusal.value.code == "invalid_request"


@pytest.mark.model
def test_a_vllm_without_a_bridge_does_not_advise_adding_a_processor():
    from unspool_workers.engines.vllm.routing import support_with

    with pytest.raises(JobFailure, match=r"it speculates\. Leave them out, or send"):
        support_with("it speculates").check(SamplingParams(extra_args={"ban": 1}))
