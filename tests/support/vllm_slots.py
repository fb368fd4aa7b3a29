"""A stand-in for the part of vLLM's model runner that the slot interface shows."""

from types import SimpleNamespace

import numpy as np
import torch

from unspool_workers.engines.vllm.bridged_row import BridgedRow
from unspool_workers.engines.vllm.reports import BridgeRequest
from unspool_workers.engines.vllm.slots import Slots

PROMPT = [7, 8, 9]


class Runner:
    """It makes its calls in vLLM's order. Without `has_hook`, it leaves out the one that we add."""

    def __init__(self, bridge, slots, draft_tokens=0, has_hook=True):
        self._tokens = torch.zeros(slots, 512, dtype=torch.int32)
        self._lengths = torch.zeros(slots, dtype=torch.int32)
        self._prefills, self._has_hook = np.zeros(slots, dtype=np.int32), has_hook
        states = SimpleNamespace(
            device=torch.device("cpu"),
            all_token_ids=SimpleNamespace(gpu=self._tokens),
            total_len=SimpleNamespace(gpu=self._lengths),
            prefill_len=SimpleNamespace(np=self._prefills),
        )
        self.slots = Slots(bridge, states, 1 + draft_tokens)

    def add(self, slot, params, published=(), folder_name="none"):
        """`params` is None for a request that does not use the bridge."""
        row = params and BridgedRow(BridgeRequest(folder_name, params, len(PROMPT), True, True))
        self.slots.add(slot, row)
        self._lengths[slot] = 0
        self.append(slot, [*PROMPT, *published])
        self._prefills[slot] = len(PROMPT) + len(published)
        self.slots.copy_first_tokens()
        return row

    def context_for(self, drafts):
        """`drafts` has the step's slots in order, each with its draft tokens."""
        inputs = [token_id for draft in drafts.values() for token_id in (0, *draft)]
        slots = [slot for slot, draft in drafts.items() for _ in range(1 + len(draft))]
        return SimpleNamespace(
            idx_mapping_np=np.array(list(drafts)),
            expanded_idx_mapping=torch.tensor(slots),
            input_ids=torch.tensor(inputs),
        )

    def append(self, slot, token_ids):
        start = int(self._lengths[slot])
        self._tokens[slot, start : start + len(token_ids)] = torch.tensor(
            token_ids, dtype=torch.int32
        )
        self._lengths[slot] += len(token_ids)

    def end_step(self):
        if self._has_hook:
            self.slots.copy_newest_tokens()

    def output(self, slot):
        return self._tokens[slot, len(PROMPT) : self._lengths[slot]].tolist()
