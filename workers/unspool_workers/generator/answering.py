"""Answering questions to the tokenizer. It has threads of its own, and takes no slot."""

import asyncio
import logging
from concurrent.futures import ThreadPoolExecutor

import msgspec

from unspool.broker.store import questions
from unspool.broker.store.deployment import Deployment
from unspool.broker.store.questions import Answer, Detokenize, Question, Tokenize
from unspool.broker.store.shard import Shard
from unspool_schemas import Failed, Unavailable
from unspool_schemas.job import decode_job
from unspool_workers.engines.base import Engine
from unspool_workers.generator.plan import image_files
from unspool_workers.models.base import Model, Prompt
from unspool_workers.runtime.errors import JobFailure

log = logging.getLogger("unspool")

_AT_ONCE = 4
_RETRY_DELAY = 0.5
# A text that is too long for the model can still be counted, up to at least this many tokens.
_COUNTED_TOKENS = 1_000_000


class Answerer:
    def __init__(self, deployment: Deployment, served_name: str, model: Model, engine: Engine):
        self._deployment, self._served_name, self._engine = deployment, served_name, engine
        self._context_length = model.context_length
        self._model = model.with_overrides(
            context_length=max(model.context_length, _COUNTED_TOKENS)
        )
        self._threads = ThreadPoolExecutor(_AT_ONCE, "unspool-tokenizer")
        self._free_threads = asyncio.Semaphore(_AT_ONCE)

    async def keep_answering(self) -> None:
        """A question is taken only if a thread is free, so that it is left to other generators."""
        async with asyncio.TaskGroup() as tasks:
            while True:
                await self._free_threads.acquire()
                task = tasks.create_task(self._reply(*await self._next_question()))
                task.add_done_callback(lambda _: self._free_threads.release())

    async def _next_question(self) -> tuple[Shard, str, bytes]:
        while True:
            try:
                shard = await self._deployment.any_shard()
                if found := await questions.next_question(shard, self._served_name):
                    return shard, *found
            except Unavailable:
                await asyncio.sleep(_RETRY_DELAY)

    async def _reply(self, shard: Shard, question_id: str, data: bytes) -> None:
        try:
            read = await asyncio.wrap_future(self._threads.submit(self._read, data))
            if isinstance(read, Prompt) and read.images:
                read = await self._engine.expand_images(read)
            reply = Answer(list(read.ids)) if isinstance(read, Prompt) else Answer(text=read)
        except JobFailure as failure:
            reply = Answer(failure=Failed(str(failure), failure.code))
        except Exception as error:
            log.error("A question to the tokenizer raised %s.", type(error).__name__)
            reply = Answer(failure=Failed(f"The tokenizer failed: {error!r}", "engine_error"))
        reply.context_length = self._context_length
        try:
            await questions.answer(shard, question_id, reply)
        except (Unavailable, ValueError) as error:  # the asker tries again, and then gives up
            log.warning("An answer from the tokenizer could not be sent: %s", error)

    def _read(self, data: bytes) -> Prompt | str:
        question: Question = msgspec.msgpack.decode(data, type=Question)
        model = self._model
        if isinstance(question, Detokenize):
            model.check_ids(question.ids, "tokens")
            return str(model.tokenizer.decode(question.ids, skip_special_tokens=False))
        if isinstance(question, Tokenize):
            return model.encode_prompt(question.text, question.add_special_tokens)
        job = decode_job(question.body)
        return model.render(job, image_files(job, question.blobs))
