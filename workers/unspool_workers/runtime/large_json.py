"""Reading and writing large JSON without holding up the streams that share the event loop."""

import asyncio
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

_T = TypeVar("_T")

_SMALL_BYTES = 32 << 10
# One thread, since more would only compete with the event loop for the GIL.
_THREAD = ThreadPoolExecutor(1, "large-json")
_LONG_STEP, _PAUSE = 0.02, 0.05


async def step(size: int, work: Callable[[], _T]) -> _T:
    """Do a step of work on JSON of `size` bytes: at once if that is small, or else in a thread."""
    if size <= _SMALL_BYTES:
        return work()
    return await asyncio.wrap_future(_THREAD.submit(_then_pause, work))


def _then_pause(work: Callable[[], _T]) -> _T:
    """Do the work, and pause afterwards if it took long.

    A JSON decoder holds the GIL until it is done. The pause lets the event loop catch up on its
    streams before the next step starts.
    """
    began_at = time.thread_time()
    result = work()
    if time.thread_time() - began_at > _LONG_STEP:
        time.sleep(_PAUSE)
    return result
