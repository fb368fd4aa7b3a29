"""A model from the Hugging Face hub, or a folder laid out like one."""

import inspect
from collections.abc import Sequence
from contextlib import suppress
from hashlib import blake2b
from importlib.resources import files
from typing import Any

import msgspec
from tokenizers.decoders import DecodeStream
from transformers import AutoConfig, AutoTokenizer, GenerationConfig

from unspool_schemas import Job
from unspool_schemas.limits import MAX_TOKENS
from unspool_workers.models.base import Detokenizer, Model, Prompt
from unspool_workers.models.detection import detect_formats
from unspool_workers.models.history import for_template
from unspool_workers.params import JobFailure, SetupError

_SAMPLING_FIELDS = ("temperature", "top_p", "top_k", "min_p", "repetition_penalty")
_PRIMING_TOKENS = 4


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
        self._template = chat_template or self._own_template(name)
        self._reserved = {
            "messages",
            *inspect.signature(self.tokenizer.apply_chat_template).parameters,
        }

        text_config = self.config.get_text_config()
        longest = getattr(text_config, "max_position_embeddings", None) or MAX_TOKENS
        self.context_length = max_model_len or longest
        self.vocab_size = text_config.vocab_size
        vocabulary = msgspec.json.encode(self.tokenizer.get_vocab(), order="sorted")
        self.fingerprint = blake2b(vocabulary, digest_size=16).hexdigest()

        settings = {"eos_token_id": getattr(text_config, "eos_token_id", None)}
        with suppress(OSError):  # generation_config.json is optional
            settings |= GenerationConfig.from_pretrained(name).to_diff_dict()
        self.sampling_defaults = {key: settings[key] for key in _SAMPLING_FIELDS if key in settings}
        ends = settings["eos_token_id"]
        ends = [*(ends if isinstance(ends, list) else [ends]), self.tokenizer.eos_token_id]
        self.stop_token_ids = sorted({end for end in ends if end is not None})

        try:
            sample = self._apply(
                Job(model=name, messages=[{"role": "user", "content": "Hi"}]), None
            )
        except JobFailure as failure:
            raise SetupError(f"{failure} Pass a working one with --chat-template.") from None
        self.reasoning_parser, self.tool_call_parser = detect_formats(
            f"{name} {self.config.model_type}", self._template_for([{}]), sample
        )

    def render(self, job: Job) -> Prompt:
        if reserved := self._reserved.intersection(job.chat_template_kwargs or ()):
            raise JobFailure(
                "invalid_request", f"`chat_template_kwargs` cannot set `{min(reserved)}`."
            )
        text = self._apply(job, job.offered_tools or None)
        if job.offered_tools and text == self._apply(job, None):
            raise JobFailure(
                "invalid_request",
                "This model's chat template drops `tools`, so the model would never see them. "
                "Start the generator with a --chat-template that renders them.",
            )
        # The batch form lets go of the GIL, which matters for a prompt of megabytes.
        backend = self.tokenizer.backend_tokenizer
        return Prompt(backend.encode_batch_fast([text], add_special_tokens=False)[0].ids, text)

    def detokenizer(self, prompt_ids: Sequence[int]) -> Detokenizer:
        return _Detokenizer(self.tokenizer.backend_tokenizer, prompt_ids[-_PRIMING_TOKENS:])

    def _own_template(self, name: str) -> str | None:
        """None leaves the choice to the tokenizer, which may have several."""
        template = self.tokenizer.chat_template
        if not template:
            raise SetupError(f"{name!r} has no chat template. Pass one with --chat-template.")
        if "named SmolLM" in template and "tools" not in template:
            return (files(__package__) / "smollm2.jinja").read_text("utf-8")
        return None

    def _template_for(self, tools: Any) -> str:
        return str(self.tokenizer.get_chat_template(self._template, tools))

    def _apply(self, job: Job, tools: Any) -> str:
        try:
            template = self._template_for(tools)
            text: str = self.tokenizer.apply_chat_template(
                for_template(job.messages, knows_developer="developer" in template),
                tools=tools,
                chat_template=template,
                add_generation_prompt=not job.continue_final_message,
                continue_final_message=job.continue_final_message,
                tokenize=False,
                **job.chat_template_kwargs or {},
            )
        except Exception as error:  # a template is a program, and can raise anything
            raise JobFailure("invalid_request", f"The chat template failed: {error}.") from None
        return text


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
