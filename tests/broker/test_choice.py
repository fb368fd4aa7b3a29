"""Which job a free slot gets, rule by rule. Claims are made by hand, so nothing is timed."""

import asyncio
from collections import Counter

import pytest

from tests.support.claims import begin, generator_queue, set_age, take, take_ids
from tests.support.fleet import BASE, results
from tests.support.servers import echo_job, wait_until
from unspool.broker.store.affinity import remember_turns
from unspool.broker.store.settings import TenantPolicy
from unspool.broker.store.worker_scripts import Offer
from unspool.broker.worker.outbox import TokenOutbox
from unspool_schemas.tokens import Closing, Opening
from unspool_workers.parser.worker import ParserWorker
from unspool_workers.runtime.worker import running


@pytest.fixture
def shard(deployment):
    return deployment.shards[0]


@pytest.fixture
def queue(shard):
    return generator_queue(shard)


@pytest.fixture
def submit(client):
    async def submit(*job_ids, **fields):
        for job_id in job_ids:
            await client.submit(echo_job("x", id=job_id, **fields))

    return submit


def numbered(prefix, count):
    return [f"{prefix}{number}" for number in range(count)]


async def test_a_begun_job_goes_only_to_its_own_version_unless_it_allows_a_change(shard, submit):
    old, new = generator_queue(shard, "a", version="1"), generator_queue(shard, "b", version="2")
    await submit("tied", "unbegun")
    await submit("free", allow_model_change=True)
    tied, unbegun, free = await take(old, 3)
    await begin(old, tied)
    await begin(old, free)
    await old.release([tied, unbegun, free])

    assert await take_ids(new, 3) == ["unbegun", "free"]
    assert await take_ids(old, 3) == ["tied"]


async def test_a_tenant_at_max_running_waits_until_one_of_its_jobs_leaves(
    deployment, queue, submit, client
):
    await deployment.set_policy("a", TenantPolicy(max_running=2))
    await submit(*numbered("a", 5), tenant="a")
    await submit("b0", tenant="b")
    assert sorted(await take_ids(queue, 9)) == ["a0", "a1", "b0"]

    await client.cancel("a0")
    assert await take_ids(queue, 9) == ["a2"]
    await deployment.set_policy("a", TenantPolicy())
    assert await take_ids(queue, 9) == ["a3", "a4"]


async def test_every_tenth_start_is_a_batch_jobs_whichever_worker_asks(shard, submit):
    await submit(*numbered("b", 3), lane="batch")
    await submit(*numbered("i", 20))
    queues = [generator_queue(shard, name) for name in "xy"]
    order = [(await take_ids(queues[turn % 2]))[0][0] for turn in range(23)]
    assert "".join(order) == ("i" * 9 + "b") * 2 + "iib"


async def test_an_interrupted_job_goes_before_new_ones_of_any_tenant_or_priority(queue, submit):
    await submit("interrupted", tenant="a", priority=9)
    await queue.release(await take(queue))
    await submit("new", tenant="b", priority=-9)
    assert await take_ids(queue, 2) == ["interrupted", "new"]


async def test_a_new_tenant_goes_next_but_has_no_credit_for_its_idle_time(queue, submit):
    await submit(*numbered("a", 40), tenant="a")
    await take(queue, 20)
    await submit(*numbered("b", 20), tenant="b")
    order = "".join(job_id[0] for job_id in await take_ids(queue, 10))
    assert order[0] == "b" and order.count("b") <= 6


async def test_waiting_tenants_start_jobs_in_the_ratio_of_their_weights(deployment, queue, submit):
    await deployment.set_policy("a", TenantPolicy(weight=3))
    await submit(*numbered("b", 40), tenant="b")
    await submit(*numbered("a", 40), tenant="a")
    starts = Counter(job_id[0] for job_id in await take_ids(queue, 40))
    assert starts["a"] == pytest.approx(30, abs=1)


async def finish(queue, claim, prompt_tokens):
    outbox = TokenOutbox(queue.shard)
    outbox.put_record(claim, Opening(prompt_tokens), b"a plan")
    outbox.put_record(claim, Closing("finished", "stop"))
    await outbox.flush()


async def shares_of_a(queue, submit):
    """Its starts among each ten, when it and `b` have equal backlogs."""
    await submit(*numbered("a", 60), tenant="a")
    await submit(*numbered("b", 60), tenant="b")
    return [sum(each[0] == "a" for each in await take_ids(queue, 10)) for _ in range(6)]


async def test_what_a_lone_tenant_used_leaves_it_neither_debt_nor_credit(
    deployment, client, queue, submit
):
    async def run(tenant, text, count, prompt_tokens):
        job_ids = [await client.submit(echo_job(text, tenant=tenant)) for _ in range(count)]
        for claim in await take(queue, count):
            await finish(queue, claim, prompt_tokens)
        await results(client, job_ids)

    async with running(ParserWorker(deployment)):
        await run("b", "x", 1, 20)
        await run("a", "x" * 400_000, 1, 100_000)
        await run("a", "x", 32, 20)
    assert set(await shares_of_a(queue, submit)) <= {4, 5, 6}


async def test_a_higher_weight_clears_the_debt_from_a_low_one(deployment, queue, submit):
    await deployment.set_policy("a", TenantPolicy(weight=0.001))
    await submit("dear", tenant="a")
    await submit("cheap", tenant="b")
    assert await take_ids(queue, 2) == ["dear", "cheap"]
    await deployment.set_policy("a", TenantPolicy())
    assert set(await shares_of_a(queue, submit)) <= {4, 5, 6}


async def test_priority_orders_one_tenants_jobs_and_gains_it_nothing(queue, submit):
    await submit("a-late", "a-later", tenant="a", priority=1)
    await submit("a-usual", tenant="a")
    await submit("a-urgent", tenant="a", priority=-(2**31) + 1)
    await submit("b-late", tenant="b", priority=5)
    order = await take_ids(queue, 5)
    assert "b-late" in order[:2]
    assert [each for each in order if each != "b-late"] == [
        "a-urgent",
        "a-usual",
        "a-late",
        "a-later",
    ]


async def test_only_the_second_death_makes_a_suspect(queue, submit):
    await submit("a", "b")
    await queue.release(await take(queue, 2), crash_reason="crashed")
    claims = await take(queue, 2)
    assert [claim.is_suspect for claim in claims] == [False, False]

    await queue.release(claims, crash_reason="crashed")
    assert await take(queue, 2) == [] and queue.view.backlog.has_suspect
    assert [claim.is_suspect for claim in await take(queue, 2, takes_suspect=True)] == [True]


async def test_only_a_job_that_has_waited_may_preempt(server, shard, queue, submit):
    await submit("chat")
    await submit("bulk", lane="batch")
    set_age(server, shard, ["chat"], -600)
    assert await queue.claim(Offer(preemptible=2)) == []
    set_age(server, shard, ["chat"], 601)
    assert [claim.job_id for claim in await queue.claim(Offer(preemptible=2))] == ["chat"]


async def test_a_drained_worker_gets_nothing(deployment, shard, queue, submit):
    await submit("a")
    await deployment.drain("worker")
    assert await take(queue) == [] and queue.view.backlog.is_draining
    assert await take_ids(generator_queue(shard, "another")) == ["a"]


async def test_an_evicted_job_blocks_neither_its_queue_nor_its_tenant(
    server, deployment, shard, submit
):
    await deployment.set_policy("a", TenantPolicy(max_running=1))
    await submit("running", "queued", "next", tenant="a")
    queue = generator_queue(shard, lease=0.2)
    await take(queue)
    server.redis.delete(f"{BASE}job:running", f"{BASE}job:queued")
    assert await wait_until(lambda: take_ids(queue)) == ["next"]
    assert not server.redis.exists(f"{BASE}model:echo:interactive")


async def test_queue_timeout_fails_only_a_job_that_no_generator_took(
    deployment, client, submit, queue
):
    await submit("taken", "left", queue_timeout=0.01)
    await queue.release(await take(queue))
    await asyncio.sleep(0.02)
    async with running(ParserWorker(deployment)):
        error = (await client.result("left")).error
    assert (error.code, "queue_timeout" in error.message) == ("timeout", True)
    assert await client.status("taken") == "queued"


class TestAffinity:
    QUESTION = "What is in this long document? " * 1000

    def next_turn(self, job_id, **fields):
        job = echo_job(self.QUESTION, id=job_id, **fields)
        job.messages += [
            {"role": "assistant", "content": "Words."},
            {"role": "user", "content": "And?"},
        ]
        return job

    @pytest.fixture
    async def pair(self, deployment, shard, client):
        """The generator that had the conversation's first turn, and another."""
        owner, other = (
            generator_queue(shard, name, affinity_wait=600) for name in ("owner", "other")
        )
        await client.submit(echo_job(self.QUESTION))
        (claim,) = await take(owner)
        await remember_turns(deployment, [claim.turn], "owner")
        return owner, other

    async def test_a_turn_waits_for_its_generator_while_other_jobs_pass(self, pair, client, submit):
        owner, other = pair
        await client.submit(self.next_turn("turn"))
        await submit("stranger")
        assert await take_ids(other, 2) == ["stranger"]
        assert await take_ids(owner, 2) == ["turn"]

    async def test_after_the_wait_anyone_takes_it_but_as_a_younger_job(
        self, pair, client, submit, server, shard
    ):
        await client.submit(self.next_turn("turn"))
        await submit("stranger")
        set_age(server, shard, ["turn"], 601)
        assert await take_ids(pair[1], 2) == ["stranger", "turn"]

    async def test_a_turn_older_than_the_lead_is_not_passed_again(
        self, pair, client, submit, server, shard
    ):
        await client.submit(self.next_turn("turn"))
        await submit("stranger")
        set_age(server, shard, ["turn"], 7 * 600)
        assert await take_ids(pair[1], 2) == ["turn", "stranger"]

    @pytest.mark.parametrize("deadline", ["timeout", "queue_timeout"])
    async def test_a_turn_with_a_short_deadline_waits_only_a_moment(
        self, pair, client, server, shard, deadline
    ):
        await client.submit(self.next_turn("turn", **{deadline: 50}))
        set_age(server, shard, ["turn"], -600)
        assert await take_ids(pair[1]) == []
        set_age(server, shard, ["turn"], 600.2)
        assert await take_ids(pair[1]) == ["turn"]

    async def test_it_does_not_wait_for_a_generator_that_has_gone(self, pair, client, server):
        await client.submit(self.next_turn("turn"))
        server.redis.zadd(f"{BASE}model:echo:workers", {"owner": 1})
        assert await take_ids(pair[1]) == ["turn"]

    async def test_a_generator_with_affinity_off_ignores_it(self, pair, client, shard):
        await client.submit(self.next_turn("turn"))
        assert await take_ids(generator_queue(shard, "other", affinity_wait=0)) == ["turn"]

    @pytest.mark.parametrize("fields", [{"tenant": "another"}, {"cache_salt": "another"}])
    async def test_a_turn_that_cannot_hit_the_cache_prefers_nobody(self, pair, client, fields):
        await client.submit(self.next_turn("turn", **fields))
        assert await take_ids(pair[1]) == ["turn"]

    async def test_a_few_more_questions_about_a_long_document_follow_the_first(self, pair, client):
        job_ids = [await client.submit(echo_job(f"{self.QUESTION} {n}?")) for n in range(12)]
        assert await take_ids(pair[1], 12) == job_ids[7:]  # by then it counts as popular
        assert await take_ids(pair[0], 12) == job_ids[:7]

    async def test_a_short_question_after_a_long_system_prompt_prefers_nobody(
        self, pair, client, deployment
    ):
        job = echo_job("Hello")
        job.messages.insert(0, {"role": "system", "content": self.QUESTION})
        await client.submit(job)
        (claim,) = await take(pair[0])
        await remember_turns(deployment, [claim.turn], "owner")
        again = await client.submit(job)
        assert await take_ids(pair[1]) == [again]

    async def test_a_cancelled_turn_leaves_no_queue_behind(self, pair, client, server):
        await client.submit(self.next_turn("turn"))
        queues = f"{BASE}model:echo:interactive:new*"
        assert server.redis.keys(queues)
        await client.cancel("turn")
        assert server.redis.keys(queues) == []
