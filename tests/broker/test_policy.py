"""A worker's own decisions. They need no Redis."""

from dataclasses import dataclass, field

import pytest

from unspool.broker.store.scripts import Offer
from unspool.broker.store.worker_scripts import Backlog
from unspool.broker.worker.policy import Load, ShardView, offer_for, place, preemptible


@dataclass(eq=False)
class Claim:
    is_batch: bool = False
    is_batch_share: bool = False
    is_suspect: bool = False
    is_on_last_try: bool = False


@dataclass(eq=False)
class Held:
    claim: Claim = field(default_factory=lambda: Claim(is_batch=True))
    new_tokens: int = 5
    can_resume: bool = True


def load(held, **fields):
    return Load(**{"slots": 8, "held": held, "can_start": 8 - held} | fields)


@pytest.mark.parametrize(
    ("state", "expected"),
    [
        (load(0), (4, 0, True)),
        (load(6, preemptible=6), (2, 0, True)),
        (load(8, preemptible=6), (0, 4, True)),
        (load(8), (0, 0, False)),
        (load(2, can_start=0, preemptible=2), (0, 0, False)),
        (load(2, can_start=0, is_engine_full=True, preemptible=2), (0, 2, True)),
        (load(1, suspect=Claim(is_suspect=True)), (4, 0, False)),
        (load(1, suspect=Claim(is_suspect=True, is_on_last_try=True)), (0, 0, False)),
        (load(0, is_paused=True), (0, 0, False)),
    ],
)
def test_how_much_a_worker_asks_for(state, expected):
    assert offer_for(state, at_most=4)[:3] == expected


def test_only_batch_jobs_that_lose_nothing_are_preempted_and_the_newest_first():
    old, new, unstarted = Held(), Held(), Held(new_tokens=0, can_resume=False)
    served_share = Held(Claim(is_batch=True, is_batch_share=True), new_tokens=256)
    spared = [
        Held(Claim()),
        Held(Claim(is_batch=True, is_suspect=True)),
        Held(can_resume=False),
        Held(Claim(is_batch=True, is_batch_share=True), new_tokens=255),
    ]
    jobs = [old, *spared, served_share, unstarted, new]
    assert preemptible(jobs) == [new, unstarted, served_share, old]


def test_jobs_take_free_slots_then_victims_slots_and_the_rest_go_back():
    claims, victim = [Claim() for _ in range(3)], Held()
    assert place(claims, Offer(free=3), load(7), [victim]) == (claims[:2], [victim], claims[2:])


def test_a_full_engine_loses_its_waiting_jobs_and_one_running_job_for_each_new_one():
    claim, waiting, victims = Claim(), Held(new_tokens=0), [Held(), Held()]
    full = load(3, is_engine_full=True)
    placement = place([claim], Offer(preemptible=3), full, [*victims, waiting])
    assert placement == ([claim], [waiting, victims[0]], [])


def test_a_second_suspect_goes_back():
    first, second = Claim(is_suspect=True), Claim(is_suspect=True)
    assert place([first, second], Offer(free=2), load(0)) == ([first], [], [second])


def view(backlog, taken=0, now=100, offer=None):
    return ShardView().after_claim(offer or Offer(has_room=True), taken, backlog, now, tick=0.4)


@pytest.mark.parametrize(
    ("backlog", "offer", "was_woken", "expected"),
    [
        (Backlog(), Offer(free=1), False, 100.4),
        (Backlog(), Offer(free=1), True, 100),
        (Backlog(workers=51), Offer(free=1), True, 100.1),
        (Backlog(retry_in_ms=20), Offer(free=1), False, 100.02),
        (Backlog(lane_rank=1), Offer(free=1), False, 0),
        (Backlog(lane_rank=2), Offer(), False, 100.4),
        (Backlog(lane_rank=2), Offer(preemptible=1), False, 100.4),
        (Backlog(lane_rank=2, may_preempt=1), Offer(preemptible=1), False, 0),
        (Backlog(has_suspect=1), Offer(free=1), False, 100.4),
        (Backlog(has_suspect=1), Offer(free=1, takes_suspect=True), False, 0),
    ],
)
def test_when_a_shard_is_asked_again(backlog, offer, was_woken, expected):
    assert view(backlog).claim_at(offer, was_woken) == pytest.approx(expected)


def test_shards_take_turns_by_lane_and_one_with_anothers_turn_waits_for_its_lead():
    in_order = [
        view(Backlog(lane_rank=2), taken=1, now=90),
        view(Backlog(lane_rank=2), taken=1, now=100),
        view(Backlog(lane_rank=2, lead_ms=30_000), taken=1, now=80),
        view(Backlog(lane_rank=1), taken=1, now=10),
        view(Backlog(), taken=1, now=0),
    ]
    assert sorted(in_order[2:] + in_order[:2], key=lambda each: each.turn_order(False)) == in_order
