"""Checking a job's settings before it runs, without holding up any other job."""

import asyncio
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

from unspool_workers.grammars.trial import compile_in_subprocess
from unspool_workers.logits.chain import check_params
from unspool_workers.logits.config import ProcessorConfig
from unspool_workers.logits.constraint_processor import vocabulary_for
from unspool_workers.logits.constraint_state import ConstraintState
from unspool_workers.logits.loading import ProcessorClass
from unspool_workers.params import SamplingParams
from unspool_workers.runtime.errors import JobFailure, Unenforceable

COMPILE_TIMEOUT = 20.0


class ParamsChecker:
    def __init__(self, config: ProcessorConfig, custom: Sequence[ProcessorClass]) -> None:
        self._config, self._custom = config, custom
        # A thread for each slot, so that no job waits behind another's schema.
        self._threads = ThreadPoolExecutor(config.max_num_seqs, "unspool-grammar")
        # Build the vocabulary's tables now. If the tokenizer does not allow that, only the jobs
        # that need them fail, later, with this same error.
        with suppress(ValueError):
            vocabulary_for(config)

    async def check(self, params: SamplingParams) -> None:
        if not self._custom and not ConstraintState.is_needed(params):
            return
        try:
            async with asyncio.timeout(COMPILE_TIMEOUT):
                await asyncio.get_running_loop().run_in_executor(self._threads, self._check, params)
        except TimeoutError:
            raise JobFailure(
                "invalid_request",
                f"The constraint took over {COMPILE_TIMEOUT:g} s to compile. Simplify its schema.",
            ) from None

    def _check(self, params: SamplingParams) -> None:
        if params.constraint:
            try:
                compile_in_subprocess(params.constraint, params.reply_format)
            except Unenforceable as error:
                raise JobFailure("invalid_request", str(error)) from None
        check_params(params, self._custom, self._config)
