"""Starting vLLM with the bridge in its workers, and a reaper to clean up its processes."""

import os
from contextlib import ExitStack
from pathlib import Path
from tempfile import mkdtemp
from typing import Any

from huggingface_hub import snapshot_download
from vllm.usage.usage_lib import UsageContext
from vllm.v1.engine.async_llm import AsyncLLM

from unspool_workers.engines.options import EngineOptions
from unspool_workers.engines.vllm.arguments import vllm_config
from unspool_workers.engines.vllm.engine import Bridging, StepObserver, VllmEngine
from unspool_workers.engines.vllm.reaper import Reaper
from unspool_workers.engines.vllm.reports import FOLDER_VARIABLE, ReportFolder
from unspool_workers.engines.vllm.routing import NOT_UNDER_SPECULATION, why_no_bridge
from unspool_workers.logits.chain import processor_config
from unspool_workers.logits.loading import check_importable, load_processors
from unspool_workers.models.hf_model import HfModel, sampling_defaults
from unspool_workers.models.version import with_version
from unspool_workers.runtime.errors import SetupError

_SLOT_ADAPTER = f"{__package__}.slot_adapter:SlotAdapter"
_BATCH_ADAPTER = f"{__package__}.batch_adapter:BatchAdapter"
# What an operator's processors can read of vLLM's `model_config`. The torch engine gives the same.
_MODEL_FACTS = (
    "model", "tokenizer", "revision", "tokenizer_revision", "tokenizer_mode", "trust_remote_code",
    "max_model_len", "dtype", "hf_config", "hf_text_config",
)  # fmt: skip


def start(options: EngineOptions) -> tuple[HfModel, VllmEngine]:
    custom = load_processors(options.logits_processors)
    for kind in custom:
        check_importable(kind)
    settings, revision = vllm_config(options)
    model = _model_for(settings.model_config, revision, options)
    facts = {name: getattr(settings.model_config, name) for name in _MODEL_FACTS if custom}
    config = processor_config(model, options.max_num_seqs, facts)
    has_slots = getattr(settings, "use_v2_model_runner", True)  # the only runner in later vLLMs
    no_bridge_reason = why_no_bridge(settings)
    is_speculative = bool(settings.speculative_config)
    _refuse_custom(custom, no_bridge_reason or (NOT_UNDER_SPECULATION if is_speculative else None))
    if not no_bridge_reason:
        settings.model_config.logits_processors = [_SLOT_ADAPTER if has_slots else _BATCH_ADAPTER]

    with ExitStack() as cleanup:
        reports, observer = ReportFolder(Path(mkdtemp(prefix="unspool-vllm-"))), StepObserver()
        reaper = Reaper(reports.folder)
        cleanup.callback(reaper.reap)
        reports.put_settings(config, custom)
        llm = _launch(settings, reports, observer)
        cleanup.callback(llm.shutdown)
        reaper.seal()

        reports.raise_setup_error()
        no_bridge_reason = why_no_bridge(settings, len(reports.sockets()))
        _refuse_custom(custom, no_bridge_reason)
        # vLLM may have shortened the context, to fit its cache in memory.
        model = model.with_overrides(context_length=llm.model_config.max_model_len)
        loaded = settings.model_config
        image_options = loaded.multimodal_config and loaded.multimodal_config.mm_processor_kwargs
        weights = loaded.model_weights or loaded.model
        model = with_version(model, weights, loaded.revision, custom, image_options)
        bridging = Bridging(
            config=config,
            custom=custom,
            reports=reports,
            has_slots=has_slots,
            is_speculative=is_speculative,
            no_bridge_reason=no_bridge_reason,
        )
        return model, VllmEngine(llm, observer, bridging, cleanup.pop_all().close)


def _model_for(chosen: Any, revision: str | None, options: EngineOptions) -> HfModel:
    """The model, with the tokenizer and sampling defaults that vLLM's own options select."""
    source = chosen.tokenizer
    if revision and not os.path.isdir(source):
        try:
            small_files = ["*.json", "*.jinja", "*.txt", "*.model", "*.py"]
            source = snapshot_download(source, revision=revision, allow_patterns=small_files)
        except (OSError, ValueError) as error:
            raise SetupError(f"Cannot load {source!r} at {revision!r}: {error}") from None
    model = HfModel(
        source,
        options.chat_template,
        trust_remote_code=chosen.trust_remote_code,
        formats=options.formats,
    )
    if chosen.multimodal_config is None:
        model = model.without_images("vLLM runs its model on text alone")
    return model.with_overrides(
        max_images=chosen.multimodal_config
        and chosen.multimodal_config.get_limit_per_prompt("image"),
        vocab_size=chosen.get_vocab_size(),
        sampling_defaults=sampling_defaults(chosen.get_diff_sampling_param()),
    )


def _launch(settings: Any, reports: ReportFolder, observer: StepObserver) -> Any:
    os.environ[FOLDER_VARIABLE] = str(reports.folder)
    try:
        return AsyncLLM.from_vllm_config(
            settings,
            usage_context=UsageContext.OPENAI_API_SERVER,
            stat_loggers=[lambda *arguments, **named: observer],
            disable_log_stats=True,
        )
    except Exception as error:
        raise SetupError(f"vLLM did not start, and its log above says why. {error}") from None
    finally:
        del os.environ[FOLDER_VARIABLE]


def _refuse_custom(custom: list[Any], no_bridge_reason: str | None) -> None:
    if custom and no_bridge_reason:
        raise SetupError(f"This generator cannot run {custom[0].__name__}: {no_bridge_reason}.")
