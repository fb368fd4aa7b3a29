"""How busy vLLM is, and so how many more prompts may wait for it."""

from statistics import fmean
from typing import Any

_STEPS_AHEAD = 2  # prompts are claimed for this many steps, so that the next is never short
_FULL_CACHE = 0.9


class AdmissionWindow:
    """Under data parallelism there are several engines, each with its own queue and cache."""

    def __init__(self, vllm_config: Any) -> None:
        engines = vllm_config.parallel_config.data_parallel_size
        step_tokens = vllm_config.scheduler_config.max_num_batched_tokens
        self._prefill_tokens: int = _STEPS_AHEAD * engines * step_tokens
        # Not blocks times their size: where layers differ, a token takes several blocks' room.
        self._cache_tokens: int = engines * (vllm_config.cache_config.kv_cache_size_tokens or 0)
        self._usual_prompt = 256.0
        self._latest: dict[int, Any] = {}  # each engine's scheduler figures

    def note_prompt(self, length: int) -> None:
        self._usual_prompt += (length - self._usual_prompt) / 8

    def note_step(self, engine: int, stats: Any) -> None:
        self._latest[engine] = stats

    def note_idle(self) -> None:
        """An idle vLLM sends no figures, so its last ones would stand for ever."""
        self._latest.clear()

    def has_queue(self) -> bool:
        """At every engine: vLLM gives a new request to the least busy."""
        return bool(self._latest) and all(s.num_waiting_reqs for s in self._latest.values())

    def is_full(self) -> bool:
        """A queue with room in the cache only waits for prefills, and clears by itself."""
        return self.has_queue() and self._cache_in_use() > _FULL_CACHE

    def window(self) -> int:
        if self.has_queue():
            return 0
        tokens: float = self._prefill_tokens
        if self._cache_tokens:
            tokens = min(tokens, self._cache_tokens * (1 - self._cache_in_use()))
        return max(int(tokens / self._usual_prompt), 1)

    def _cache_in_use(self) -> float:
        return fmean([stats.kv_cache_usage for stats in self._latest.values()] or [0])
