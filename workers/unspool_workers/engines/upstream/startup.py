"""Connecting to an upstream server, and loading the tokenizer of the model that it runs."""

import asyncio
from contextlib import AsyncExitStack

from unspool_workers.engines.options import EngineOptions
from unspool_workers.engines.upstream.engine import HUNG_AFTER, UpstreamEngine
from unspool_workers.engines.upstream.handshake import check_token_ids, find_card
from unspool_workers.engines.upstream.server import (
    Upstream,
    UpstreamFailed,
    UpstreamRefused,
    UpstreamUnavailable,
)
from unspool_workers.models.hf_model import HfModel
from unspool_workers.models.version import version_of
from unspool_workers.runtime.errors import SetupError


async def connect(options: EngineOptions) -> tuple[HfModel, UpstreamEngine]:
    assert options.upstream
    async with AsyncExitStack() as cleanup:
        upstream = Upstream(options.upstream, options.upstream_api_key)
        cleanup.push_async_callback(upstream.aclose)
        try:
            card = find_card(await upstream.models(), options.model)
            model = HfModel(
                options.model,
                options.chat_template,
                trust_remote_code=options.trust_remote_code,
                formats=options.formats,
            )
            async with asyncio.timeout(HUNG_AFTER):
                await check_token_ids(upstream, card, model.tokenizer)
        except (UpstreamUnavailable, UpstreamFailed, UpstreamRefused, TimeoutError) as error:
            needs_key = isinstance(error, UpstreamRefused) and error.status in (401, 403)
            cure = "Check --upstream-api-key." if needs_key else "Start it, or check --upstream."
            raise SetupError(f"Cannot use {upstream.url}: {error}. {cure}") from None
        longest = card.context_length or options.max_model_len or model.context_length
        if (options.max_model_len or 0) > longest:
            raise SetupError(
                f"The upstream's context is {longest:,} tokens. Lower --max-model-len."
            )
        # The server's weights cannot be read from here, so the version goes by their name.
        model = model.with_overrides(
            context_length=options.max_model_len or longest,
            max_images=options.max_images,
            version=version_of(model.fingerprint, card.root or card.id),
        )
        cleanup.pop_all()
    return model, UpstreamEngine(upstream, card, model, options.max_num_seqs)
