"""What the vllm and openai engines share: something else steps, and a task follows each request."""

import asyncio
from abc import abstractmethod
from collections.abc import Callable, Coroutine
from typing import Any

from unspool_workers.engines.base import Engine, EngineDied, Output
from unspool_workers.runtime.errors import JobFailure


class StreamedEngine(Engine):
    """A task's `JobFailure` fails its job. Any other exception is the engine's death."""

    def __init__(self, slots: int) -> None:
        self._slots = slots
        self._tasks: dict[str, asyncio.Task[None]] = {}
        self._started: set[str] = set()  # those that have had a token
        self._outputs: list[Output] = []
        self._has_news = asyncio.Event()
        self._crash: Exception | None = None

    @abstractmethod
    def _window(self) -> int:
        """How many requests may be waiting for their first token."""

    def abort(self, request_id: str) -> None:
        self._started.discard(request_id)
        if task := self._tasks.pop(request_id, None):
            task.cancel()

    async def step(self) -> list[Output]:
        await self._has_news.wait()
        outputs, self._outputs = self._outputs, []
        if not self._crash:
            self._has_news.clear()
        elif not outputs:
            raise self._crash
        return outputs

    def room(self, free_slots: int) -> int:
        if self._crash and not self._tasks:
            raise EngineDied(f"lost its engine to {self._crash!r}"[:1000])
        # Jobs that are claimed, and still being rendered, count as waiting too.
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
                self._die(error)

        self._tasks[request_id] = asyncio.create_task(follow())

    def _emit(self, output: Output) -> None:
        if output.request_id not in self._tasks:
            return
        self._outputs.append(output)
        self._has_news.set()
        if output.token_ids and output.request_id not in self._started:
            self._started.add(output.request_id)
            self._announce_room()

    def _announce_room(self) -> None:
        if self.on_room:
            self.on_room()

    def _die(self, error: Exception) -> None:
        self._crash = self._crash or error
        self._has_news.set()
