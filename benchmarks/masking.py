"""The cost of masking one token, beside lm-format-enforcer: `python -m benchmarks.masking`.

Both follow the same document, with their tokenizer tables built beforehand. The peer's core says
which tokens are allowed and touches no logits, so the target is judged on the same work. unspool's
cost with the mask applied is shown too.
"""

import json
import time
from statistics import median

import torch
from lmformatenforcer import JsonSchemaParser, TokenEnforcer, TokenEnforcerTokenizerData

from benchmarks.report import print_floor, print_machine, print_table
from benchmarks.samples import NESTED_SCHEMA
from tests.support.small_model import config_for, small_model
from unspool_workers.logits import BatchUpdate, SamplingParams
from unspool_workers.logits.constraint_processor import ConstraintProcessor, vocabulary_for
from unspool_workers.logits.constraint_state import ConstraintState, allows
from unspool_workers.params import Constraint

ROUNDS = 9
PARAMS = SamplingParams(constraint=Constraint(answer={"json": NESTED_SCHEMA}))
DOCUMENT = {
    "harbour": {"name": "Gull Point North", "berths": 42},
    "tides": [
        {"kind": "high", "minute": 310, "note": "Deep enough for the ferry to leave on time."},
        {"kind": "low", "minute": 684, "note": "The causeway is dry."},
    ],
}


def mask_pass(ids, config):
    output, seconds = [], 0
    guide = ConstraintState(vocabulary_for(config), PARAMS, output)
    for token_id in ids:
        began = time.thread_time()
        mask = guide.mask()
        seconds += time.thread_time() - began
        assert allows(mask, token_id) and not allows(mask, config.stop_token_ids[0])
        output.append(token_id)
    return seconds


def applied_pass(ids, config):
    guidance, output = ConstraintProcessor(config, torch.device("cpu"), False), []
    logits, seconds = torch.zeros(1, config.vocab_size), 0
    guidance.update_state(BatchUpdate(1, [], [(0, PARAMS, [], output)], []))
    for token_id in ids:
        logits.zero_()
        began = time.thread_time()
        guidance.apply(logits)
        seconds += time.thread_time() - began
        assert logits[0, token_id] == 0 and logits[0, config.stop_token_ids[0]] < 0
        output.append(token_id)
    return seconds


def peer_pass(ids, tables):
    enforcer, seconds = TokenEnforcer(tables, JsonSchemaParser(NESTED_SCHEMA)), 0
    for position, token_id in enumerate(ids):
        began = time.thread_time()
        allowed = enforcer.get_allowed_tokens(ids[:position])
        seconds += time.thread_time() - began
        assert allowed.is_token_allowed(token_id)
    return seconds


def peer_tables(tokenizer, use_bitmask):
    zero, special = tokenizer.encode("0")[-1], set(tokenizer.all_special_ids)
    tokens = []
    for token_id in set(range(len(tokenizer))) - special:
        text = tokenizer.decode([zero, token_id])[1:]
        tokens.append((token_id, text, len(text) > len(tokenizer.decode([token_id]))))
    return TokenEnforcerTokenizerData(
        tokens, tokenizer.decode, tokenizer.eos_token_id, use_bitmask, len(tokenizer)
    )


def main():
    print_machine()
    torch.set_num_threads(1)  # as the peer has
    tokenizer, config = small_model().tokenizer, config_for()
    ids = tokenizer.encode(json.dumps(DOCUMENT))
    sides = {
        "unspool": (mask_pass, config),
        "unspool, applied to the logits": (applied_pass, config),
        "lm-format-enforcer, lists": (peer_pass, peer_tables(tokenizer, False)),
        "lm-format-enforcer, bitmask": (peer_pass, peer_tables(tokenizer, True)),
    }
    costs = {name: [] for name in sides}
    for _ in range(ROUNDS):
        for name, (one_pass, tables) in sides.items():
            costs[name].append(one_pass(ids, tables) / len(ids) * 1e6)
    rows = {name: [median(each), each[0]] for name, each in costs.items()}
    print_table(f"Microseconds of CPU a token, over {len(ids)}", ["median", "first pass"], rows)
    ours, _, *peers = (row[0] for row in rows.values())
    raise SystemExit(not print_floor("Cheaper than the peer's best", min(peers) / ours, 10))


if __name__ == "__main__":
    main()
