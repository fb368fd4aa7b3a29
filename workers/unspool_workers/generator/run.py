"""One claim on one job, from the moment that this generator takes it until it lets it go."""

import asyncio
from dataclasses import dataclass, field
from enum import Enum, auto
from time import monotonic

from unspool.broker.worker.queue import Claim, ShardQueue
from unspool_workers.engines.base import Output
from unspool_workers.generator.decoder import OutputDecoder


class RunState(Enum):
    # In these three, the run holds a slot.
    PLANNING = auto()  # its job is being read, rendered and checked
    ADDING = auto()  # the engine is accepting it
    GENERATING = auto()  # the engine's tokens are being decoded and published
    # These four are final.
    ENDED = auto()  # the output is complete, or the engine ended it with an error
    FAILED = auto()  # the job could not be started, or its tokens could not be decoded
    RETURNED = auto()  # the job goes back to its queue, to be continued by any generator
    LOST = auto()  # the job was cancelled or taken over, or Redis could not be reached


_EARLY_ENDS = {RunState.FAILED, RunState.RETURNED, RunState.LOST}

# For each state, those that can follow it. A state that is not a key is final.
TRANSITIONS = {
    RunState.PLANNING: {RunState.ADDING, *_EARLY_ENDS},
    RunState.ADDING: {RunState.GENERATING, *_EARLY_ENDS},
    RunState.GENERATING: {RunState.ENDED, *_EARLY_ENDS},
}


@dataclass(slots=True, eq=False)
class Run:
    """Only `RunningJobs` changes a run."""

    claim: Claim
    queue: ShardQueue  # the one that the job came from
    state: RunState = RunState.PLANNING
    state_since: float = field(default_factory=monotonic)
    start_task: asyncio.Task[None] | None = None  # takes it through PLANNING and ADDING
    early_outputs: list[Output] = field(default_factory=list)  # those that came while ADDING
    decoder: OutputDecoder | None = None  # set on entering GENERATING
    inherited_tokens: int = 0  # how many had been published before this claim
    can_resume: bool = True  # whether the engine loses nothing if the job is pre-empted

    @property
    def is_over(self) -> bool:
        return self.state not in TRANSITIONS

    @property
    def new_tokens(self) -> int:
        return self.decoder.token_count - self.inherited_tokens if self.decoder else 0

    def move_to(self, state: RunState) -> None:
        if state not in TRANSITIONS.get(self.state, ()):
            raise RuntimeError(f"A run cannot go from {self.state.name} to {state.name}.")
        self.state, self.state_since = state, monotonic()
