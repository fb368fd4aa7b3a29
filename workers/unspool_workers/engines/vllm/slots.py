"""Following requests' tokens on vLLM's slot interface, without waiting for the forward pass.

vLLM keeps tokens on the device, and a read from there waits for all the work that was queued before
it. So a read in `apply` would wait for that step's forward pass. Instead a copy is queued as soon
as the step before has sampled, and `apply` waits only for that copy.

A worker follows only the rows that it samples, so it must sample a request at every step.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import Any

import torch

from unspool_workers.engines.vllm.bridge import Bridge
from unspool_workers.engines.vllm.bridged_row import BridgedRow, Place


class Slots:
    """`states` is vLLM's state of all slots. One step adds at most `tokens_per_step` to each."""

    def __init__(self, bridge: Bridge, states: Any, tokens_per_step: int) -> None:
        self._bridge, self._states = bridge, states
        self._from_end = torch.arange(-tokens_per_step, 0, device=states.device)
        # vLLM does not say when a request ends, so a row stays until its slot is reused.
        self._rows: dict[int, BridgedRow] = {}
        self._added: dict[int, BridgedRow] = {}  # whose first tokens are yet to be copied
        self._sampled: dict[int, BridgedRow] = {}  # whose newest tokens are yet to be copied
        self._readers: list[Callable[[], None]] = []  # each reads one queued copy
        self._last_copy: torch.cuda.Event | None = None

    def add(self, slot: int, row: BridgedRow | None) -> None:
        for rows in (self._rows, self._added, self._sampled):
            rows.pop(slot, None)
        if row:
            self._rows[slot] = self._added[slot] = row

    def copy_first_tokens(self) -> None:
        """Call this once vLLM has stored the new requests' tokens."""
        added, self._added = self._added, {}
        for slot, row in added.items():
            # A new job that needs only masks has nothing to copy: it does not need its prompt.
            if (end := int(self._states.prefill_len.np[slot])) > row.length:
                # vLLM may keep these in mapped host memory, and CUDA makes the host wait for a
                # copy from there to the host. So they go to the device first.
                tokens = self._states.all_token_ids.gpu[slot, row.length : end].clone()
                self._queue_copy(tokens, row.extend)

    def copy_newest_tokens(self) -> None:
        """Call this once vLLM has stored what it sampled. One copy has the ends of all slots."""
        rows, self._sampled = self._sampled, {}
        if not rows:
            return

        def extend(ends: list[list[int]]) -> None:
            for slot, row in rows.items():
                *newest, length = ends[slot]
                if length > row.length:
                    row.extend(newest[row.length - length :])

        lengths = self._states.total_len.gpu.long()[:, None]
        tokens = self._states.all_token_ids.gpu
        newest = tokens.gather(1, (lengths + self._from_end).clamp_(0, tokens.shape[1] - 1))
        self._queue_copy(torch.cat([newest.long(), lengths], dim=1), extend)

    def apply(self, logits: torch.Tensor, context: Any) -> None:
        slots = context.idx_mapping_np.tolist()
        ours = {slot: self._rows[slot] for slot in slots if slot in self._rows}
        if not ours:
            return
        # These find nothing to do unless vLLM skipped a call in the last step. A late copy waits
        # for the forward pass, but gives the same tokens.
        self.copy_first_tokens()
        if not ours.keys().isdisjoint(self._sampled):
            self.copy_newest_tokens()
        self._read_copies()
        if len(logits) == len(slots):
            places = {slot: Place(row) for row, slot in enumerate(slots)}
        else:
            places = _places_with_drafts(context, ours)
        self._bridge.apply(logits, {row: places[slot] for slot, row in ours.items()})
        self._sampled |= ours

    def _queue_copy(self, tensor: torch.Tensor, read: Callable[[Any], None]) -> None:
        copy = tensor.to("cpu", non_blocking=True, copy=True)
        self._readers.append(lambda: read(copy.tolist()))
        if tensor.is_cuda:
            self._last_copy = torch.cuda.current_stream().record_event()

    def _read_copies(self) -> None:
        if self._readers and self._last_copy:
            self._last_copy.synchronize()
        readers, self._readers = self._readers, []
        for read in readers:
            read()


def _places_with_drafts(context: Any, slots: Iterable[int]) -> dict[int, Place]:
    """Only the device knows the drafts' rows, so this read waits for the forward pass."""
    columns = [context.expanded_idx_mapping.long(), context.input_ids.long()]
    rows_of = defaultdict[int, list[int]](list)
    slot_of_row, inputs = torch.stack(columns).tolist()
    for row, slot in enumerate(slot_of_row):
        rows_of[slot].append(row)
    # A request's first row has its last real token as its input, and each other a draft token.
    return {
        slot: Place(rows_of[slot][0], [inputs[row] for row in rows_of[slot][1:]]) for slot in slots
    }
