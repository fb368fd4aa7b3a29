"""A logits processor that stops a job from writing the same run of tokens twice.

    PYTHONPATH=examples unspool generator MODEL --logits-processors no_repeats:NoRepeats

A job turns it on with `extra_args={"no_repeat": 3}`.
"""

import math

from unspool_workers.logits import LogitsProcessor, RowStates


class NoRepeats(LogitsProcessor):
    @classmethod
    def validate_params(cls, params):
        size = (params.extra_args or {}).get("no_repeat", 1)
        if not isinstance(size, int) or size < 1:
            raise ValueError("`no_repeat` must be a whole number of tokens, 1 or more.")

    def __init__(self, config, device, is_pin_memory):
        self.rows = RowStates(self.state_for)

    def state_for(self, params, prompt_ids, output_ids):
        size = (params.extra_args or {}).get("no_repeat")
        return (size, output_ids) if size else None

    def update_state(self, batch_update):
        self.rows.follow(batch_update)

    def apply(self, logits):
        for row, (size, output) in self.rows.items():
            recent = output[len(output) - size + 1 :]
            for start in range(len(output) - size + 1):
                if output[start : start + size - 1] == recent:
                    logits[row, output[start + size - 1]] = -math.inf
        return logits
