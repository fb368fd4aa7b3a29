"""An operator's own processor, for generators that tests start."""

import math
import time

from unspool_workers.logits import LogitsProcessor, RowStates


class Obedient(LogitsProcessor):
    """Does what a job's `extra_args` say."""

    @classmethod
    def validate_params(cls, params):
        if "nonsense" in (params.extra_args or {}):
            raise ValueError("`nonsense` is not an order.")

    def __init__(self, config, device, is_pin_memory):
        self._rows = RowStates(lambda params, _, output: (params.extra_args or {}, output))

    def update_state(self, batch_update):
        self._rows.follow(batch_update)

    def apply(self, logits):
        for row, (orders, output_ids) in self._rows.items():
            if len(output_ids) == orders.get("raise_at"):
                raise KeyError("as ordered")
            if "mask_all" in orders:
                logits[row] = -math.inf
            if "count_from" in orders:
                logits[row, orders["count_from"] + len(output_ids)] = 1000
            time.sleep(orders.get("dawdle", 0))
        return logits
