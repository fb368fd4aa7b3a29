"""The states of a run."""

import pytest

from unspool_workers.generator.run import Run, RunState

FINAL = [RunState.ENDED, RunState.FAILED, RunState.RETURNED, RunState.LOST]


@pytest.mark.parametrize(
    ("state", "illegal"),
    [
        ("PLANNING", "GENERATING"),
        ("PLANNING", "ENDED"),
        ("ADDING", "ENDED"),
        ("GENERATING", "ADDING"),
        ("GENERATING", "GENERATING"),
    ],
)
def test_a_run_cannot_skip_or_repeat_a_state(state, illegal):
    run = Run(None, None, RunState[state])
    with pytest.raises(RuntimeError, match=f"from {state} to {illegal}"):
        run.move_to(RunState[illegal])
    assert (run.state.name, run.is_over) == (state, False)


@pytest.mark.parametrize("final", FINAL)
def test_nothing_follows_a_final_state(final):
    run = Run(None, None, RunState.GENERATING)
    run.move_to(final)
    assert run.is_over
    for state in RunState:
        with pytest.raises(RuntimeError):
            run.move_to(state)
