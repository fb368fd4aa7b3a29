"""Test-compiles a large constraint in a subprocess, where a crash or a hang is harmless.

The compiler is native code. In a thread it cannot be interrupted, and if it overflows its stack,
the whole generator crashes. Small constraints can cause neither problem, so they skip the trial,
which costs half a second.
"""

import resource
import subprocess
import sys
from contextlib import suppress
from functools import lru_cache

import msgspec
from llguidance import LLTokenizer

from unspool_workers.grammars.compiling import Compiler
from unspool_workers.params import Constraint, ReplyFormat
from unspool_workers.runtime.errors import Unenforceable

MAX_CONSTRAINT_BYTES = 1 << 20
TIMEOUT = 10.0
_MAX_MEMORY = 4 << 30
_SMALL_BYTES, _FEW_OBJECTS, _FEW_LOOK_AHEADS = 16 << 10, 256, 8


def encode_constraint(constraint: Constraint) -> bytes:
    data = msgspec.json.encode(constraint)
    if len(data) > MAX_CONSTRAINT_BYTES:
        raise Unenforceable(f"its schemas are over the limit of {MAX_CONSTRAINT_BYTES:,} bytes")
    return data


def compile_in_subprocess(constraint: Constraint, reply: ReplyFormat) -> None:
    """Compile the constraint in a subprocess, if it is large.

    A crash or a hang there raises `Unenforceable`. Ordinary compile errors do not: the real
    compilation reports them.
    """
    data = encode_constraint(constraint)
    look_aheads = data.count(b"(?=") + data.count(b"(?!")
    if (
        len(data) > _SMALL_BYTES
        or data.count(b"{") > _FEW_OBJECTS
        or look_aheads > _FEW_LOOK_AHEADS
    ):
        _run_trial(data, reply.reasoning_parser or "", reply.tool_call_parser or "")


@lru_cache(256)
def _run_trial(constraint: bytes, reasoning_parser: str, tool_call_parser: str) -> None:
    command = [sys.executable, "-P", "-m", __name__, reasoning_parser, tool_call_parser]
    try:
        subprocess.run(command, input=constraint, capture_output=True, timeout=TIMEOUT, check=True)
    except subprocess.TimeoutExpired:
        raise Unenforceable(f"it takes over {TIMEOUT:g} s to compile; simplify it") from None
    except subprocess.CalledProcessError:
        raise Unenforceable("it is too large or too deep to compile; simplify it") from None


def _main(reasoning_parser: str, tool_call_parser: str) -> None:
    # These limits also end a trial whose generator has been killed.
    limits = {"DATA": _MAX_MEMORY, "CPU": 2 * int(TIMEOUT), "CORE": 0}
    for name, limit in limits.items():
        with suppress(ValueError):  # a lower limit is already set
            resource.setrlimit(getattr(resource, f"RLIMIT_{name}"), (limit, limit))
    constraint = msgspec.json.decode(sys.stdin.buffer.read(), type=Constraint)
    formats = reasoning_parser or None, tool_call_parser or None
    with suppress(Unenforceable):
        Compiler(LLTokenizer("byte"), {}, *formats, after_reasoning=False).compile(constraint)


if __name__ == "__main__":
    _main(*sys.argv[1:])
