"""Time one format of each other family beside vLLM's: `python -m benchmarks.parsing_families`."""

import re
from typing import Any

from benchmarks.parsing import load_peers, measure
from benchmarks.parsing_peers import Unspool
from benchmarks.parsing_streams import SHORT_CALLS, Stream, load_tokenizer, long_call
from tests.support.call_writers import WRITERS
from unspool.parsing.formats import markup_of

TARGET = 3.0
FORMATS = (
    "deepseek_v4", "kimi_k3", "minimax_m3", "qwen3_coder", "muse", "inkling", "hy_v4", "minicpm5",
    "apertus", "xlam", "plamo3", "functiongemma", "lfm2",
)  # fmt: skip
# Markers that are one token in these models. vLLM's parsers look some of them up by id.
_ONE_TOKEN = (
    r"<\|[\w:]+\|>|</?(?:tool_calls?|arg_\w+|\w+_function_call|escape)>|｜DSML｜|\]<\]\w+\[>\["
)


def streams_for(tokenizer: Any) -> list[Stream]:
    replies = {"two short calls": SHORT_CALLS, "long call": [long_call(tokenizer, "", 1_000)]}
    streams = []
    for format in FORMATS:
        for name, calls in replies.items():
            ids = tokenizer.encode(WRITERS[format](calls), add_special_tokens=False)
            deltas = [tokenizer.decode([token]) for token in ids]
            streams.append(Stream(format, name, ids, deltas, ("", calls)))
    return streams


def main() -> None:
    tokenizer = load_tokenizer()
    tokenizer.add_tokens(sorted(set(re.findall(_ONE_TOKEN, markup_of(*FORMATS)))))
    contenders = [Unspool(tokenizer), *load_peers(tokenizer, ["vllm"])]
    print(f"\nMicroseconds of CPU a token (median). The target is a lead of {TARGET:g}x.\n")
    print("| format | stream | unspool | vllm | lead |\n|---|---|---|---|---|")
    is_met = True
    for stream in streams_for(tokenizer):
        try:
            for peer in contenders[1:]:
                peer.make(stream.format)
        except Exception as error:  # some of vLLM's parsers need its Rust extension
            print(f"| {stream.format} | {stream.name} | | cannot run: {error!r:.80} | |")
            continue
        [[ours, *peers]] = measure(contenders, [stream], rounds=9)
        lead = min((peer.cost / ours.cost for peer in peers), default=None)
        is_met &= ours.outcome == "right" and (lead is None or lead >= TARGET)
        verdict = f"{lead:.1f}x{' MISSED' * (lead < TARGET)}" if lead else "no peer"
        print(
            f"| {stream.format} | {stream.name} | {ours} | {''.join(map(str, peers))} | {verdict} |"
        )
    raise SystemExit(not is_met)


if __name__ == "__main__":
    main()
