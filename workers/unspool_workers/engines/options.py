"""What an operator chooses about a generator's model and engine."""

from dataclasses import dataclass, field
from typing import Any

ENGINES = ("vllm", "torch", "openai", "echo")


@dataclass(frozen=True, kw_only=True)
class EngineOptions:
    model: str
    engine: str = "torch"
    max_num_seqs: int = 256
    max_model_len: int | None = None
    chat_template: str | None = None  # the template's text, not a path
    reasoning_parser: str | None = None  # None chooses it by the model
    tool_call_parser: str | None = None
    dtype: str = "auto"
    device: str = "auto"
    kv_cache_memory_bytes: int | None = None  # for torch; vLLM gets it in `vllm_arguments`
    trust_remote_code: bool = False
    logits_processors: tuple[str, ...] = ()
    max_images: int | None = None  # in one job
    mm_processor_kwargs: dict[str, Any] | None = None
    echo_rate: float = 0
    upstream: str | None = None
    upstream_api_key: str | None = field(default=None, repr=False)
    vllm_arguments: tuple[str, ...] = ()  # as on vLLM's own command line

    @property
    def formats(self) -> tuple[str | None, str | None]:
        return self.reasoning_parser, self.tool_call_parser
