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
from unspool_workers.engines.expansion import Expansion
from unspool_workers.generator.plan import image_files
from unspool_workers.models.base import Model, Prompt
from unspool_workers.runtime.errors import JobFailure

log = logging.getLogger("unspool")

_AT_ONCE = 4  # questions with images, and as many without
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
        self._threads = ThreadPoolExecutor(2 * _AT_ONCE, "unspool-tokenizer")

    async def keep_answering(self) -> None:
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(self._keep_taking(tasks, with_images=False))
            tasks.create_task(self._keep_taking(tasks, with_images=True))

    async def _keep_taking(self, tasks: asyncio.TaskGroup, with_images: bool) -> None:
        """Take a question only when it can start at once. Until then, another generator may."""
        turns = asyncio.Semaphore(_AT_ONCE)
        while True:
            await turns.acquire()
            task = tasks.create_task(self._reply(*await self._next_question(with_images)))
            task.add_done_callback(lambda _: turns.release())

    async def _next_question(self, with_images: bool) -> tuple[Shard, str, bytes]:
        while True:
            try:
                shard = await self._deployment.any_shard()
                if found := await questions.next_question(shard, self._served_name, with_images):
                    return shard, *found
            except Unavailable:
                await asyncio.sleep(_RETRY_DELAY)

    async def _reply(self, shard: Shard, question_id: str, data: bytes) -> None:
        claim = asyncio.create_task(questions.keep_claim(shard, question_id))
        try:
            reply = await asyncio.wait_for(self._answer_to(data), questions.ANSWER_WITHIN)
        except TimeoutError:  # its asker has given up
            log.warning("A question to the tokenizer took too long, and was dropped.")
            return
        finally:
            claim.cancel()
        reply.context_length = self._context_length
        try:
            await questions.answer(shard, question_id, reply)
        except (Unavailable, ValueError) as error:  # the asker tries again, and then gives up
            log.warning("An answer from the tokenizer could not be sent: %s", error)

    async def _answer_to(self, data: bytes) -> Answer:
        try:
            read = await asyncio.wrap_future(self._threads.submit(self._read, data))
            if isinstance(read, Expansion):
                read = await self._engine.expand_images(read)
            return Answer(list(read.ids)) if isinstance(read, Prompt) else Answer(text=read)
        except JobFailure as failure:
            return Answer(failure=Failed(str(failure), failure.code))
        except Exception as error:
            log.error("A question to the tokenizer raised %s.", type(error).__name__)
            return Answer(failure=Failed(f"The tokenizer failed: {error!r}", "engine_error"))

    def _read(self, data: bytes) -> Expansion | Prompt | str:
        question: Question = msgspec.msgpack.decode(data, type=Question)
        model = self._model
        if isinstance(question, Detokenize):
            model.check_ids(question.ids, "tokens")
            return str(model.tokenizer.decode(question.ids, skip_special_tokens=False))
        if isinstance(question, Tokenize):
            return model.encode_prompt(question.text, question.add_special_tokens)
        job = decode_job(question.body)
        prompt = model.render(job, image_files(job, question.blobs))
        return Expansion(job, prompt, self._context_length) if prompt.images else prompt
