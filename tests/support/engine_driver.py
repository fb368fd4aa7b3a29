"""Running jobs on a bare engine, as the generator would."""

from dataclasses import dataclass, field
from itertools import count

from tests.support.small_model import question, short_question
from unspool.broker.store.blobs import split_blobs
from unspool_workers.engines.base import Engine, Request
from unspool_workers.engines.expansion import Expansion
from unspool_workers.generator.plan import image_files, make_plan
from unspool_workers.models.base import Model
from unspool_workers.runtime.errors import JobFailure

_numbers = count()


@dataclass
class Reply:
    ids: list[int]  # with those from before a takeover
    text: str = ""
    reason: str | None = None
    failure: JobFailure | None = None
    enforcements: list = field(default_factory=list)
    cached_tokens: int = 0
    scores: list = field(default_factory=list)
    prompt_scores: list | None = None


@dataclass
class Driver:
    name: str
    model: Model
    engine: Engine

    def request(self, text="Tell me about the sea.", published=(), **fields):
        job = short_question(text, **{"max_tokens": 5, **fields})
        plan = make_plan(job, self.model)
        return Request(f"request-{next(_numbers)}", plan.prompt, list(published), plan.params)

    async def seeing(self, content, published=(), **fields):
        """A request whose user message has images."""
        job = question("", messages=[{"role": "user", "content": content}], **fields)
        job, blobs = split_blobs(job)
        rendered = self.model.render(job, image_files(job, blobs))
        prompt = await self.engine.expand_images(
            Expansion(job, rendered, self.model.context_length)
        )
        params = make_plan(job, self.model, prompt).params
        return Request(f"request-{next(_numbers)}", prompt, list(published), params)

    async def reply(self, *arguments, **fields):
        return (await self.run(self.request(*arguments, **fields)))[0]

    async def run(self, *requests):
        replies = {request.id: Reply(list(request.output_ids)) for request in requests}
        running = {}
        for request in requests:
            try:
                self.engine.support.check(request.params)
                await self.engine.prepare(request.params)
                await self.engine.add(request)
                running[request.id] = request.params
            except JobFailure as failure:
                replies[request.id].failure = failure
        while running:
            for output in await self.engine.step():
                params = running.get(output.request_id)
                if params and _record(replies[output.request_id], output, params):
                    self.engine.abort(output.request_id)
                    del running[output.request_id]
        for request in requests:
            reply, detokenizer = replies[request.id], self.model.detokenizer(request.prompt)
            ends = request.params.stop_token_ids
            reply.text = "".join(detokenizer.step(i) for i in reply.ids if i not in ends)
        return list(replies.values())


def _record(reply, output, params):
    """Return whether the reply has ended."""
    reply.enforcements += output.details
    reply.scores += output.scores or ()
    reply.prompt_scores = reply.prompt_scores or output.prompt_scores
    reply.cached_tokens = output.cached_tokens or reply.cached_tokens
    for token_id in output.token_ids:
        reply.ids.append(token_id)
        if token_id in params.stop_token_ids or len(reply.ids) >= params.max_tokens:
            reply.reason = "stop" if token_id in params.stop_token_ids else "length"
            return True
    reply.reason, reply.failure = output.finish_reason, output.failure
    return bool(reply.reason or reply.failure)
