"""One request that uses the bridge, as vLLM's worker knows it."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import msgspec

from unspool_workers.engines.vllm.reports import BRIDGE_REQUEST_KEY, BridgeRequest, FailureReport
from unspool_workers.logits.constraint_state import ConstraintState
from unspool_workers.runtime.errors import JobFailure


class BridgedRow:
    """It has a copy of the request's tokens, which an adapter keeps up to date."""

    def __init__(self, request: BridgeRequest) -> None:
        self.request = request
        self.prompt_ids: list[int] = []  # stays empty if the row needs only masks
        self.output_ids: list[int] = []  # the live list that processors see
        # How many of the request's tokens have been copied, or skipped as not needed.
        self.length = request.prompt_length if request.needs_only_masks else 0
        self.state: ConstraintState | None = None  # if it needs only masks, from its first step
        self.failure: FailureReport | None = None

    @classmethod
    def of(cls, vllm_params: Any) -> "BridgedRow | None":
        text = (vllm_params.extra_args or {}).get(BRIDGE_REQUEST_KEY)
        return cls(msgspec.json.decode(text, type=BridgeRequest)) if text else None

    def extend(self, token_ids: Sequence[int]) -> None:
        """Add the tokens that follow the first `length`."""
        missing = max(self.request.prompt_length - self.length, 0)
        self.prompt_ids += token_ids[:missing]
        self.output_ids += token_ids[missing:]
        self.length += len(token_ids)

    def fail(self, failure: JobFailure) -> None:
        self.failure = FailureReport(failure.code, failure.message)


class Place(NamedTuple):
    """Where a request is in one step's logits.

    Under speculative decoding, each token of its `draft` has a further row, right after its first.
    """

    row: int
    draft: Sequence[int] = ()
