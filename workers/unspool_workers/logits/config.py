"""What a processor is told about its model and its engine, under our names and under vLLM's."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NoReturn


class ConfigSection:
    """Stands in for one section of vLLM's configuration. It is the same on every engine."""

    def __init__(self, path: str, tokenizer: Any, values: Mapping[str, Any]) -> None:
        self._path, self._tokenizer = path, tokenizer
        vars(self).update(values)

    def __getattr__(self, name: str) -> Any:
        # `_path` is not there yet while a copy is being made.
        _raise_missing(self, vars(self).get("_path", ""), name)


@dataclass(frozen=True, kw_only=True)
class ProcessorConfig:
    tokenizer: Any  # a transformers tokenizer
    vocab_size: int  # the width of the logits
    stop_token_ids: tuple[int, ...]
    max_num_seqs: int
    # How the engine loaded the model. These become the attributes of `model_config`.
    model_facts: Mapping[str, Any] = field(default_factory=dict, compare=False, repr=False)

    @property
    def model_config(self) -> ConfigSection:
        values = {**self.model_facts, "get_vocab_size": self._get_vocab_size}
        return ConfigSection("vllm_config.model_config", self.tokenizer, values)

    @property
    def scheduler_config(self) -> ConfigSection:
        values = {"max_num_seqs": self.max_num_seqs}
        return ConfigSection("vllm_config.scheduler_config", self.tokenizer, values)

    @property
    def speculative_config(self) -> None:
        """Processors never run under speculative decoding."""

    def _get_vocab_size(self) -> int:
        return self.vocab_size

    if not TYPE_CHECKING:  # so that a type checker still finds a misspelt attribute

        def __getattr__(self, name):
            _raise_missing(self, "vllm_config", name)


VllmConfig = ProcessorConfig


def cached_tokenizer_from_config(model_config: ConfigSection) -> Any:
    """The model's tokenizer, for a processor that asks for it in vLLM's way."""
    return model_config._tokenizer


def _raise_missing(owner: object, path: str, name: str) -> NoReturn:
    """Raise an AttributeError, so that `hasattr` and `getattr` with a default still work."""
    known = ", ".join(each for each in dir(owner) if not each.startswith("_"))
    raise AttributeError(f"unspool does not provide `{path}.{name}`. `{path}` has only: {known}")
