"""Estimating how busy vLLM is, to decide how many more jobs the generator should claim."""

from statistics import fmean
from typing import Any

# Claim enough prompts to fill this many steps, so that vLLM's next step never lacks work.
_STEPS_AHEAD = 2
_FULL_CACHE = 0.9
# Only a first token shows how much of a prompt was cached. After long uncached prompts, this many
# jobs may still start, so that the estimate falls quickly if cached prompts follow.
_SMALLEST_WINDOW = 8


class AdmissionWindow:
    """Works out from vLLM's scheduler statistics how many jobs may wait for a first token.

    Under data parallelism vLLM has several engines, each with its own queue and cache.
    """

    def __init__(self, vllm_config: Any) -> None:
        engines = vllm_config.parallel_config.data_parallel_size
        step_tokens = vllm_config.scheduler_config.max_num_batched_tokens
        self._prefill_tokens: int = _STEPS_AHEAD * engines * step_tokens
        # The number of blocks times their size would be too high: in a model with several kinds of
        # layer, one token takes space in several blocks.
        self._cache_tokens: int = engines * (vllm_config.cache_config.kv_cache_size_tokens or 0)
        self._average_prefill = 256.0  # a prompt's tokens that were not in the prefix cache
        self._latest: dict[int, Any] = {}  # each engine's latest scheduler statistics

    def note_prefill(self, uncached_tokens: int) -> None:
        self._average_prefill += (max(uncached_tokens, 1) - self._average_prefill) / 4

    def note_step(self, engine: int, stats: Any) -> None:
        self._latest[engine] = stats

    def note_idle(self) -> None:
        """Forget the statistics. An idle vLLM sends no new ones, so they would stay stale."""
        self._latest.clear()

    def has_queue(self) -> bool:
        """Whether every engine has a queue. vLLM gives a new request to the least busy one."""
        return bool(self._latest) and all(s.num_waiting_reqs for s in self._latest.values())

    def is_full(self) -> bool:
        """Whether requests are waiting and the cache is nearly full.

        While the cache has room, a queue is only waiting for prefills, and clears by itself.
        """
        return self.has_queue() and self.cache_in_use() > _FULL_CACHE

    def window(self) -> int:
        if self.has_queue():
            return 0
        tokens: float = self._prefill_tokens
        if self._cache_tokens:
            tokens = min(tokens, self._cache_tokens * (1 - self.cache_in_use()))
        return max(int(tokens / self._average_prefill), _SMALLEST_WINDOW)

    def cache_in_use(self) -> float:
        return fmean([stats.kv_cache_usage for stats in self._latest.values()] or [0])
