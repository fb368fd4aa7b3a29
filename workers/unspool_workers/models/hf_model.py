"""A model from the Hugging Face hub, or a folder laid out like one."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from hashlib import blake2b
from typing import Any

import msgspec
from tokenizers.decoders import DecodeStream
from transformers import AutoConfig, AutoTokenizer, GenerationConfig

from unspool_schemas import Job
from unspool_schemas.limits import MAX_TOKENS
from unspool_workers.errors import SetupError
from unspool_workers.models.base import Detokenizer, Model, Prompt
from unspool_workers.models.chat_template import ChatTemplate
from unspool_workers.models.detection import detect_formats

_SAMPLING_FIELDS = (
    "temperature", "top_p", "top_k", "min_p", "repetition_penalty", "presence_penalty",
    "frequency_penalty",
)  # fmt: skip
_PRIMING_TOKENS = 4


def sampling_defaults(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Those of a generation config's settings that `vllm serve` takes as defaults too."""
    return {key: settings[key] for key in _SAMPLING_FIELDS if settings.get(key) is not None}


class HfModel(Model):
    tokenizer: Any

    def __init__(
        self,
        name: str,
        chat_template: str | None = None,
        max_model_len: int | None = None,
        trust_remote_code: bool = False,
    ) -> None:
        try:
            self.config = AutoConfig.from_pretrained(name, trust_remote_code=trust_remote_code)
            self.tokenizer = AutoTokenizer.from_pretrained(
                name, trust_remote_code=trust_remote_code
            )
        except (OSError, ValueError) as error:
            raise SetupError(
                f"Cannot load {name!r}. Give a model's name on the Hugging Face hub, or its "
                f"folder. The cause: {error}"
            ) from None
        if not hasattr(self.tokenizer, "backend_tokenizer"):
            raise SetupError(f"{name!r} has no tokenizer.json. Use a copy of it that has one.")
        self.tokenizer.backend_tokenizer.no_truncation()
        self.tokenizer.backend_tokenizer.no_padding()
        added = self.tokenizer.backend_tokenizer.get_added_tokens_decoder()
        self.control_tokens = {id_: token.content for id_, token in added.items() if token.special}
        self.template = ChatTemplate(self.tokenizer, chat_template)

        text_config = self.config.get_text_config()
        longest = getattr(text_config, "max_position_embeddings", None) or MAX_TOKENS
        self.context_length = max_model_len or longest
        self.vocab_size = text_config.vocab_size
        vocabulary = msgspec.json.encode(self.tokenizer.get_vocab(), order="sorted")
        self.fingerprint = blake2b(vocabulary, digest_size=16).hexdigest()

        settings = {"eos_token_id": getattr(text_config, "eos_token_id", None)}
        with suppress(OSError):  # generation_config.json is optional
            settings |= GenerationConfig.from_pretrained(name).to_diff_dict()
        self.sampling_defaults = sampling_defaults(settings)
        ends = settings["eos_token_id"]
        ends = [*(ends if isinstance(ends, list) else [ends]), self.tokenizer.eos_token_id]
        self.stop_token_ids = sorted({end for end in ends if end is not None})

        self.reasoning_parser, self.tool_call_parser = detect_formats(
            f"{name} {self.config.model_type}", self.template.source, self.template.sample
        )

    def render(self, job: Job) -> Prompt:
        text = self.template.render(job)
        # The batch form lets go of the GIL, which matters for a prompt of megabytes.
        backend = self.tokenizer.backend_tokenizer
        return Prompt(backend.encode_batch_fast([text], add_special_tokens=False)[0].ids, text)

    def detokenizer(self, prompt_ids: Sequence[int]) -> Detokenizer:
        return _Detokenizer(self.tokenizer.backend_tokenizer, prompt_ids[-_PRIMING_TOKENS:])


class _Detokenizer:
    """`context` is the prompt's end: without it, some tokenizers drop a leading space."""

    def __init__(self, backend: Any, context: Sequence[int]) -> None:
        self._backend = backend
        self._stream = DecodeStream(skip_special_tokens=False)
        self._unfinished: list[int] = []
        if "\ufffd" not in backend.decode(context, skip_special_tokens=False):
            for token_id in context:
                self.step(token_id)

    def step(self, token_id: int) -> str:
        text: str | None = self._stream.step(self._backend, token_id)
        if text is None:
            self._unfinished.append(token_id)
            return ""
        self._unfinished.clear()
        return text

    def flush(self) -> str:
        return str(self._backend.decode(self._unfinished, skip_special_tokens=False))
