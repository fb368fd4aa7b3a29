"""A model from the Hugging Face hub, or a folder laid out like one."""

import logging
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import cache, partial
from hashlib import blake2b
from pathlib import Path
from typing import Any

import msgspec
from transformers import AutoConfig, AutoTokenizer, GenerationConfig, PreTrainedConfig
from transformers.utils.hub import cached_file

from unspool.parsing.formats import find_formats, marks_turns, markup_of
from unspool.parsing.patterns import usual
from unspool.parsing.reasoning import ReasoningFormat
from unspool_schemas import Job
from unspool_schemas.job_fields import SETTINGS
from unspool_schemas.limits import MAX_IMAGES, MAX_TOKENS
from unspool_workers.models.base import Detokenizer, ImageFile, Model, Prompt, prompt_too_long
from unspool_workers.models.chat_template import ChatTemplate
from unspool_workers.models.control_tokens import MARK, ControlTokens, as_text, encode
from unspool_workers.models.detokenizing import StreamDetokenizer, token_text
from unspool_workers.models.format_choice import FormatChoice, full_names
from unspool_workers.models.history import Turn, turns_of
from unspool_workers.models.image_marks import numbers_in, place_images
from unspool_workers.models.images import check_sizes
from unspool_workers.models.reshapes import results_in_call_order
from unspool_workers.models.round_trip import Formats, RoundTrip
from unspool_workers.models.template_file import read_template
from unspool_workers.models.version import version_of
from unspool_workers.runtime.errors import JobFailure, SetupError

log = logging.getLogger("unspool")

_NO_TEMPLATE = "This model has no chat template."
_PRIMING_TOKENS = 4
_CHUNK_LENGTH = 128 << 10


def sampling_defaults(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Pick from a generation config the settings that `vllm serve` also uses as defaults."""
    names = (name for name, setting in SETTINGS.items() if setting.from_model)
    return {name: settings[name] for name in names if settings.get(name) is not None}


class HfModel(Model):
    tokenizer: Any

    def __init__(
        self,
        name: str,
        chat_template: str | None = None,
        max_model_len: int | None = None,
        trust_remote_code: bool = False,
        formats: Formats = (None, None),
        may_misread: bool = False,
    ) -> None:
        """`formats` has those that the operator named. `FormatChoice` chooses the others.

        Raises `SetupError` if those would misread the model, unless `may_misread` is set.
        """
        if name.startswith((".", "/", "~")) and not Path(name).is_dir():
            raise SetupError(
                f"There is no folder {name!r}. Give a model's name on the Hugging Face hub, or "
                "its folder."
            )
        try:
            # With mistral_common installed, Mistral's models would get another kind of tokenizer.
            self.tokenizer = AutoTokenizer.from_pretrained(
                name, trust_remote_code=trust_remote_code, mistral_format=False
            )
        except (OSError, ValueError) as error:
            raise SetupError(
                f"Cannot load {name!r}. Give a model's name on the Hugging Face hub, or its "
                f"folder. The cause: {error}"
            ) from None
        self.config = _load_config(name, trust_remote_code)
        if not hasattr(self.tokenizer, "backend_tokenizer"):
            raise SetupError(f"{name!r} has no tokenizer.json. Use a copy of it that has one.")
        self.tokenizer.backend_tokenizer.no_truncation()
        self.tokenizer.backend_tokenizer.no_padding()
        added = self.tokenizer.backend_tokenizer.get_added_tokens_decoder()
        self.control_tokens = {id_: token.content for id_, token in added.items() if token.special}
        self.token_text = cache(partial(token_text, self.tokenizer.backend_tokenizer))

        text_config = self.config.get_text_config()
        longest = getattr(text_config, "max_position_embeddings", None) or MAX_TOKENS
        self.context_length = max_model_len or longest
        self.vocab_size = getattr(text_config, "vocab_size", None) or len(self.tokenizer)
        vocabulary = msgspec.json.encode(self.tokenizer.get_vocab(), order="sorted")
        self.fingerprint = blake2b(vocabulary, digest_size=16).hexdigest()
        self.version = version_of(self.fingerprint)  # an engine adds what it knows of the weights

        settings = {"eos_token_id": getattr(text_config, "eos_token_id", None)}
        with suppress(OSError):  # generation_config.json is optional
            settings |= GenerationConfig.from_pretrained(name).to_diff_dict()
        self.sampling_defaults = sampling_defaults(settings)
        ends = settings["eos_token_id"]
        ends = [*(ends if isinstance(ends, list) else [ends]), self.tokenizer.eos_token_id]
        self.stop_token_ids = sorted({end for end in ends if end is not None})

        if not (chat_template or self.tokenizer.chat_template):
            chat_template = _processors_template(name)
        self.has_template = bool(chat_template or self.tokenizer.chat_template)
        if self.has_template:
            self.template = ChatTemplate(self.tokenizer, chat_template)
            self.template.sample()  # raises if the template cannot render a plain question
            self._choose_formats(name, added, formats, may_misread)
            self._find_markers(added)
        else:
            log.warning("%s It takes only jobs with a `prompt`.", _NO_TEMPLATE)

    def _choose_formats(
        self, name: str, added: dict[int, Any], named: Formats, may_misread: bool
    ) -> None:
        ends = self.tokenizer.batch_decode([[end] for end in self.stop_token_ids])
        trip = RoundTrip(self.template, ends, self.control_tokens.values())
        markers = " ".join([trip.text, *(token.content for token in added.values())])
        self.full_names = full_names(getattr(self.tokenizer, "response_template", None), markers)
        try:
            self.format_choice = FormatChoice(
                f"{name} {self.config.model_type}", self.template, trip, self.full_names, named
            )
            refusal = self.format_choice.refusal()
        except ValueError as error:
            raise SetupError(str(error)) from None
        if refusal and not may_misread:
            raise SetupError(f"{refusal} `unspool check` shows what was tried.")
        self.reasoning_parser, self.tool_call_parser = self.format_choice.formats

    def _find_markers(self, added: dict[int, Any]) -> None:
        """Learn from the chat template the model's markers, and whether it takes images."""
        # Find the markers that message text must not turn into. Some are not flagged as special
        # tokens, such as DeepSeek's role markers and Qwen's markers for tool results.
        plain = self.template.plain_conversation()
        markup = markup_of(*self.formats())
        texts = [token.content for token in added.values() if not token.special]
        markers = [text for text in texts if text.strip() and not text[0].isalnum()]
        roles = [marker for marker in markers if marker in plain and marker not in markup]
        # An image's placeholder is what the template writes from one added token to the last.
        written = encode(self.tokenizer.backend_tokenizer, self.template.image_placeholder)
        if at := [
            i for i, each in enumerate(written) if each in added and added[each].content.strip()
        ]:
            self.image_placeholder, self.max_images = written[at[0] : at[-1] + 1], MAX_IMAGES
            roles += [added[written[i]].content for i in at]
        others = [
            m for m in markers if m not in roles and (m in self.template.source or m in markup)
        ]
        self._spellings = ControlTokens([*self.control_tokens.values(), *roles, *others])
        self._other_markup = " ".join(others)

    def encode_prompt(self, text: str, add_special_tokens: bool = True) -> Prompt:
        self._refuse_if_far_too_long(text)
        backend = self.tokenizer.backend_tokenizer
        (encoded,) = backend.encode_batch_fast([text], add_special_tokens=add_special_tokens)
        return Prompt(encoded.ids, text)

    def render_messages(self, job: Job, images: Sequence[ImageFile]) -> Prompt:
        if not self.has_template:
            raise JobFailure(
                "invalid_request",
                f"{_NO_TEMPLATE} Send a `prompt` in place of `messages`, or start the generator "
                "with --chat-template.",
            )
        check_sizes(images)
        marked = self._spellings.marked
        turns = results_in_call_order(turns_of(job.messages))
        reasoning = find_formats(self.formats()[0], None)[0] or ReasoningFormat()
        if usual(reasoning.closer) in self.template.source:
            for turn in turns[:-1] if job.continue_final_message else turns:
                if turn["role"] == "assistant":
                    turn["content"] = _with_closer_escaped(turn, reasoning)
        reasons = (job.reasoning_parser or self.reasoning_parser) not in (None, "none")
        variables = self.template.variables.for_template(job.chat_template_kwargs or {}, reasons)
        text = self.template.render(
            [marked(turn, self._markup_allowed(job, turn, turn is turns[-1])) for turn in turns],
            marked(job.offered_tools),
            marked(variables, self._markup(job)),
            job.continue_final_message,
        )
        self._refuse_if_far_too_long(text)
        ids = encode(self.tokenizer.backend_tokenizer, text)
        files = [images[i] for turn in turns for i in numbers_in(turn["content"])] if images else []
        placed = place_images(ids, self.image_placeholder, files) if files else ()
        return Prompt(ids, text.replace(MARK, ""), placed)

    def _markup(self, job: Job) -> str:
        return f"{markup_of(*self.formats(), *self.formats(job))} {self._other_markup}"

    def _markup_allowed(self, job: Job, turn: Turn, is_last: bool) -> str:
        """Return the markers that may become real tokens if this turn's text contains them.

        Instructions, past replies and prefills may use the markers of reasoning and tool calls.
        User messages and tool results may use none. If the markers also begin and end turns, as
        Harmony's do, only a prefill may use them.
        """
        if turn["role"] in ("user", "tool"):
            return ""
        is_prefill = is_last and job.continue_final_message
        if not is_prefill and marks_turns(*self.formats(), *self.formats(job)):
            return ""
        return self._markup(job)

    def _refuse_if_far_too_long(self, text: str) -> None:
        """Raise `prompt_too_long` for a huge prompt, without tokenizing all of it.

        Tokenizing takes a second and 100 MB of memory for each megabyte of text. So this counts
        tokens chunk by chunk, and stops once they clearly exceed the context.
        """
        if len(text) <= _CHUNK_LENGTH:
            return
        backend, tokens = self.tokenizer.backend_tokenizer, 0
        text = text.replace(MARK, "\n")  # so that an escaped control token is not counted as one
        for start in range(0, len(text), _CHUNK_LENGTH):
            tokens += len(encode(backend, text[start : start + _CHUNK_LENGTH]))
            # Cutting the text into chunks adds tokens, so the limit has a wide margin.
            if tokens > 2 * self.context_length:
                raise prompt_too_long(f"over {self.context_length:,}", self.context_length)

    def detokenizer(self, prompt: Prompt) -> Detokenizer:
        return StreamDetokenizer(self.tokenizer.backend_tokenizer, prompt.ids[-_PRIMING_TOKENS:])


def _with_closer_escaped(turn: Turn, reasoning: ReasoningFormat) -> str:
    """Return a past reply's content, with mere mentions of the reasoning's closer escaped.

    Templates drop a past reply's text up to `</think>`, even if the reply only mentions that tag. A
    first closer that really ends reasoning is not escaped.
    """
    content: str = turn["content"]
    closer = usual(reasoning.closer)
    before, found, after = content.partition(closer)
    opens = before.lstrip().startswith(usual(reasoning.opener).strip())
    # This closer really ends reasoning.
    if "reasoning" not in turn and (opens or before[-1:] in ("", "\n")):
        return before + found + as_text(after, closer)
    return as_text(content, closer)


def _processors_template(name: str) -> str | None:
    """Older vision models keep their template apart from their tokenizer."""
    with suppress(OSError):
        if path := cached_file(name, "chat_template.json"):
            return read_template(Path(path))
    return None


def _load_config(name: str, trust_remote_code: bool) -> Any:
    """Load the model's config, or just the fields that we need if transformers cannot load it.

    Only the torch engine needs transformers to know the architecture, and it loads its own config.
    """
    with suppress(OSError, ValueError):
        return AutoConfig.from_pretrained(name, trust_remote_code=trust_remote_code)
    settings: dict[str, Any] = {}
    with suppress(OSError):  # a folder may have a tokenizer but no config
        settings, _ = PreTrainedConfig.get_config_dict(name)
    settings |= settings.get("text_config") or {}
    wanted = ("model_type", "vocab_size", "max_position_embeddings", "eos_token_id")
    return PreTrainedConfig(**{key: settings[key] for key in wanted if key in settings})
