"""Whether tenants get their shares, and at what cost: `python -m benchmarks.fairness`."""

import asyncio
import sys
from collections import Counter
from statistics import median

import uvloop

from benchmarks.report import print_ceiling, print_machine
from tests.support.claims import generator_queue, take
from tests.support.servers import echo_job, echo_pipeline, fresh_redis
from unspool import Client, Content
from unspool.broker.store.deployment import Deployment
from unspool.broker.store.settings import TenantPolicy

BACKLOG = 10_000
SLOTS, RATE = 16, 400
SECONDS = 20
SHORT, LONG = 40, 400  # tokens in a job
CLAIMS = 200


async def starts_before_a_newcomer() -> int:
    """The most jobs of a backlogged tenant that start while another tenant's one job waits."""
    with fresh_redis() as (server, _):
        async with Client(server.url) as client:
            for number in range(BACKLOG):
                await client.submit(echo_job("a" * (200 + number % 200), tenant="backlog"))
            async with echo_pipeline(server.url, rate=RATE, slots=SLOTS):
                worst = 0
                for number in range(10):
                    await asyncio.sleep(0.5)
                    job = echo_job("b", tenant=f"newcomer-{number}")
                    times = (await client.result(await client.submit(job))).timings
                    starts = [
                        each.started_at or 0
                        for state in ("running", "finished")
                        async for each in client.jobs(state=state, tenant="backlog")
                    ]
                    # A job that was claimed just before the submission starts just after it.
                    since = times.submitted_at + 0.005
                    worst = max(worst, sum(since < at < times.started_at for at in starts))
                return worst


async def ratio_of_tokens(heavy_job: int, light_job: int) -> float:
    """Tokens of a tenant of weight 2 over those of one of weight 1, while both have a queue."""
    tokens = Counter[str]()

    async def keep_one_waiting(client: Client, tenant: str, length: int) -> None:
        while True:
            async for event in client.stream(echo_job("a" * length, tenant=tenant)):
                tokens[tenant] += len(event.text) if isinstance(event, Content) else 0

    with fresh_redis() as (server, _):
        async with (
            echo_pipeline(server.url, rate=RATE, slots=SLOTS) as deployment,
            Client(server.url) as client,
            asyncio.TaskGroup() as tasks,
        ):
            await deployment.set_policy("heavy", TenantPolicy(weight=2))
            users = [
                tasks.create_task(keep_one_waiting(client, *each))
                for each in [("heavy", heavy_job), ("light", light_job)] * 3 * SLOTS
            ]
            await asyncio.sleep(SECONDS)
            for user in users:
                user.cancel()
    return tokens["heavy"] / tokens["light"]


async def microseconds_for_a_claim(tenant_counts: list[int]) -> list[float]:
    """Redis's time for a claim of one job, with 5,000 waiting. The sides take turns."""
    with fresh_redis() as (server, _):
        deployments = [await Deployment.connect(server.url, f"of-{n}") for n in tenant_counts]
        for tenants in tenant_counts:
            async with Client(server.url, prefix=f"of-{tenants}") as client:
                for number in range(5000):
                    await client.submit(echo_job("a", tenant=f"tenant-{number % tenants}"))
        costs: list[list[float]] = [[] for _ in deployments]
        queues = [generator_queue(each.shards[0]) for each in deployments]
        for _ in range(10):
            for queue, its_costs in zip(queues, costs, strict=True):
                server.redis.config_resetstat()
                for _ in range(CLAIMS):
                    assert await take(queue)
                stats = server.redis.info("commandstats")["cmdstat_evalsha"]
                its_costs.append(stats["usec_per_call"])
        for deployment in deployments:
            await deployment.aclose()
    return [median(each) for each in costs]


async def report() -> bool:
    passed = await starts_before_a_newcomer()
    verdicts = [print_ceiling(f"Of {BACKLOG:,} jobs, started before a newcomer's", passed, 0, "")]
    for heavy, light in ((SHORT, SHORT), (LONG, SHORT), (SHORT, LONG)):
        ratio = await ratio_of_tokens(heavy, light)
        what = f"Weights 2 and 1, jobs of {heavy} and {light} tokens: {ratio:.2f} to 1, off by"
        verdicts.append(print_ceiling(what, abs(ratio / 2 - 1) * 100, 10, "%"))
    one, many = await microseconds_for_a_claim([1, 1000])
    what = f"A claim among 1,000 tenants ({many:.0f} µs), against 1 ({one:.0f} µs)"
    return all([*verdicts, print_ceiling(what, many / one, 1.25)])


if __name__ == "__main__":
    print_machine()
    sys.exit(not uvloop.run(report()))
