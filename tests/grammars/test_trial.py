"""A large constraint is first compiled in a subprocess, where a crash or a hang is harmless."""

import pytest

from tests.support.json_schemas import chain, in_array
from unspool_workers.grammars import trial
from unspool_workers.params import Constraint, ReplyFormat
from unspool_workers.runtime.errors import Unenforceable

pytestmark = pytest.mark.slow


def test_a_crash_that_the_depth_limit_misses_ends_only_the_trial():
    by_anchors = Constraint(answer={"json": chain(10_000, in_array, "#d{}")})
    with pytest.raises(Unenforceable, match="too large or too deep"):
        trial.compile_in_subprocess(by_anchors, ReplyFormat())
    trial.compile_in_subprocess(
        Constraint(answer={"choice": [f"c{i}" for i in range(3000)]}), ReplyFormat()
    )


def test_a_compilation_that_does_not_end_is_killed(monkeypatch):
    monkeypatch.setattr(trial, "TIMEOUT", 2)
    wide = {"type": "object", "patternProperties": {f"^a{i}$": {} for i in range(40_000)}}
    with pytest.raises(Unenforceable, match="over 2 s"):
        trial.compile_in_subprocess(Constraint(answer={"json": wide}), ReplyFormat())
