"""The base of the vllm and openai engines, in which another process runs the model.

Each request has an asyncio task that reads its stream of tokens and passes them to `_emit`. `step`
computes nothing: it waits for outputs, and returns those that have collected since its last call.
"""

import asyncio
from abc import abstractmethod
from collections.abc import Callable, Coroutine
from typing import Any

from unspool_workers.engines.base import Engine, EngineDied, Output
from unspool_workers.runtime.errors import JobFailure


class StreamedEngine(Engine):
    """A `JobFailure` in a request's task fails that job. Any other exception kills the engine."""

    def __init__(self, slots: int) -> None:
        self._slots = slots
        self._tasks: dict[str, asyncio.Task[None]] = {}
        self._started: set[str] = set()  # the requests that have had their first token
        self._outputs: list[Output] = []
        self._step_can_return = asyncio.Event()
        self._crash: Exception | None = None

    @abstractmethod
    def _window(self) -> int:
        """How many requests may be waiting for their first token."""

    def abort(self, request_id: str) -> None:
        self._started.discard(request_id)
        if task := self._tasks.pop(request_id, None):
            task.cancel()

    async def step(self) -> list[Output]:
        await self._step_can_return.wait()
        outputs, self._outputs = self._outputs, []
        if not self._crash:
            self._step_can_return.clear()
        elif not outputs:
            raise self._crash
        return outputs

    def room(self, free_slots: int) -> int:
        if self._crash and not self._tasks:
            raise EngineDied(f"lost its engine to {self._crash!r}"[:1000])
        # Every job that holds a slot and has had no token is waiting, even one whose prompt is
        # still being rendered.
        waiting = self._slots - free_slots - len(self._started)
        return 0 if self._crash else max(min(self._window() - waiting, free_slots), 0)

    async def aclose(self) -> None:
        tasks = list(self._tasks.values())
        for request_id in list(self._tasks):
            self.abort(request_id)
        await asyncio.gather(*tasks, return_exceptions=True)

    def _follow(self, request_id: str, stream: Callable[[], Coroutine[Any, Any, None]]) -> None:
        async def follow() -> None:
            try:
                await stream()
            except JobFailure as failure:
                self._emit(Output(request_id, [], failure=failure))
            except Exception as error:
                self._record_crash(error)

        self._tasks[request_id] = asyncio.create_task(follow())

    def _emit(self, output: Output) -> None:
        if output.request_id not in self._tasks:
            return
        self._outputs.append(output)
        self._step_can_return.set()
        if output.token_ids and output.request_id not in self._started:
            self._started.add(output.request_id)
            self._announce_room()

    def _announce_room(self) -> None:
        if self.on_room:
            self.on_room()

    def _record_crash(self, error: Exception) -> None:
        self._crash = self._crash or error
        self._step_can_return.set()
