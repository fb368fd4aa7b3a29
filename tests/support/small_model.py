"""The real small model, loaded once for all the tests of a run."""

import copy
from contextlib import aclosing, asynccontextmanager
from functools import cache

import torch
from transformers import AutoModelForCausalLM

from tests.support.servers import SMALL_MODEL
from unspool import Job
from unspool.broker.store.deployment import Deployment
from unspool_workers.engines.torch.engine import TorchEngine
from unspool_workers.generator.worker import Generator
from unspool_workers.logits import ProcessorConfig
from unspool_workers.models.chat_template import ChatTemplate
from unspool_workers.models.hf_model import HfModel
from unspool_workers.models.version import with_version
from unspool_workers.parser.worker import ParserWorker
from unspool_workers.runtime.worker import running


@cache
def small_model():
    return HfModel(SMALL_MODEL)


@cache
def weights():
    return AutoModelForCausalLM.from_pretrained(SMALL_MODEL, dtype="float32").eval()


def model_with(template):
    model = copy.copy(small_model())
    model.template = ChatTemplate(model.tokenizer, template)
    return model


def tokenizer_with(*markers):
    """The model's tokenizer, with one special token for each of these."""
    tokenizer = copy.deepcopy(small_model().tokenizer)
    tokenizer.add_tokens(list(markers), special_tokens=True)
    return tokenizer


def config_for(tokenizer=None):
    tokenizer = tokenizer or small_model().tokenizer
    return ProcessorConfig(
        tokenizer=tokenizer,
        vocab_size=len(tokenizer),
        stop_token_ids=(tokenizer.eos_token_id,),
        max_num_seqs=32,
    )


def torch_engine(*custom):
    return TorchEngine(weights(), config_for(), list(custom))


def question(text, **fields):
    defaults = {"model": "small", "temperature": 0, "max_tokens": 16}
    return Job(**{**defaults, "messages": [{"role": "user", "content": text}], **fields})


def short_turns(text):
    """Without the template's own system prompt, which is most of the cost of a short job."""
    return [{"role": "system", "content": ""}, {"role": "user", "content": text}]


def short_question(text, **fields):
    return question(text, messages=short_turns(text), **fields)


@asynccontextmanager
async def torch_pipeline(url, *custom, slots=32):
    """A generator on the torch engine and a parser, on this event loop."""
    async with aclosing(await Deployment.connect(url, None)) as deployment:
        engine = torch_engine(*custom)
        model = with_version(small_model(), SMALL_MODEL, None, list(custom))  # as a process has it
        generator = Generator(deployment, model, engine, served_name="small", slots=slots)
        async with running(generator, ParserWorker(deployment)):
            yield


def forward_logprobs(ids):
    """Row n has the logprobs of what follows the first n + 1 ids, from one plain forward pass."""
    with torch.inference_mode():
        return weights()(torch.tensor([ids])).logits[0].log_softmax(1)
