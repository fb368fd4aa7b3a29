"""Jobs and their readers, against any Redis URL with an echo generator and a parser behind it."""

import asyncio
import random
import secrets
from collections import Counter
from contextlib import aclosing, asynccontextmanager, suppress
from dataclasses import dataclass
from functools import partial

import httpx2
import msgspec

from tests.soak import dialects
from tests.soak.checker import Sightings, broken_promises
from tests.soak.followers import Followers
from tests.soak.jobs import TENANTS, make_case, tenant_name
from tests.support.gateway import running_gateway
from tests.support.servers import wait_until
from unspool import Client, JobConflict, Unavailable, UnspoolError
from unspool.broker.client.monitoring import Monitor
from unspool.broker.store.deployment import Deployment
from unspool.broker.store.settings import TenantPolicy
from unspool_workers.gateway.routes import DIALECTS

_JOBS_FOR_EACH_REQUEST = 25


@dataclass(frozen=True)
class Report:
    violations: list[str]
    endings: Counter
    continued: int  # jobs that more than one generator took up
    versions: Counter  # jobs, by the versions that wrote them
    turns_kept: int
    subscribers_killed: int


class Load:
    """`job_timeout` is how many seconds one job may take, before its wait counts as endless."""

    def __init__(self, url, *, seed, jobs, model="echo", size=40, at_once=150, job_timeout=120):
        run = secrets.token_hex(4)
        self._tenants = [tenant_name(run, index) for index in range(TENANTS)]
        cases = (make_case(seed, n, run=run, model=model, size=size) for n in range(jobs))
        self._sightings = {case.job.id: Sightings(case) for case in cases}
        self._url, self._seed, self._run, self._job_timeout = url, seed, run, job_timeout
        self._model = model
        self._conversations = [
            dialects.Conversation(
                DIALECTS[n % len(DIALECTS)].path, f"soak-{run}-http-{n}", f"{n} abc é日🌊" * 6
            )
            for n in range(jobs // _JOBS_FOR_EACH_REQUEST)
        ]
        self._slots = asyncio.Semaphore(at_once)

    @property
    def ended(self):
        return sum(bool(seen.result or seen.error) for seen in self._sightings.values())

    async def run(self):
        async with (
            Client(self._url) as self._client,
            Client(self._url) as self._other_client,
            aclosing(await Deployment.connect(self._url, None, first_retry_for=30)) as deployment,
            self._as_a_stranger() as self._stranger,
        ):
            self._deployment = deployment
            await deployment.set_policy(self._tenants[0], TenantPolicy(weight=2))
            await deployment.set_policy(self._tenants[1], TenantPolicy(max_running=24))
            for client in (self._client, self._other_client):
                await wait_until(partial(_connects, client))
            followers = Followers(
                self._url, deployment, self._run, self._model, self._sightings, self._seed
            )
            async with followers.running():
                await asyncio.gather(self._for_each_job(self._follow), self._converse())
                await self._for_each_job(self._look_back)
                await followers.finish(self._job_timeout)
            status = await Monitor(deployment).status()
            await deployment.set_policy(self._tenants[0], TenantPolicy())
            await deployment.set_policy(self._tenants[1], TenantPolicy())
        return self._report(status, followers.kills)

    @asynccontextmanager
    async def _as_a_stranger(self):
        """An HTTP client whose tenant has only the dialects' requests."""
        async with (
            running_gateway(self._url, api_keys=["stranger"]) as gateway,
            httpx2.AsyncClient(
                base_url=gateway.url,
                headers={"authorization": "Bearer stranger"},
                timeout=self._job_timeout,
                trust_env=False,
            ) as http,
        ):
            yield http

    async def _try_as_a_stranger(self, seen):
        path = f"/v1/jobs/{seen.case.job.id}"
        for method, end in (("GET", ""), ("GET", "/events"), ("POST", "/cancel"), ("DELETE", "")):
            status = (await self._stranger.request(method, path + end)).status_code
            seen.strangers_got += [status] * (status != 503)  # which says that Redis is away

    async def _converse(self):
        async def take_turns(conversations):
            for each in conversations:
                await dialects.converse(self._stranger, each, self._model)

        waiting = iter(self._conversations)
        await asyncio.gather(*(take_turns(waiting) for _ in range(8)))

    async def _for_each_job(self, action):
        async def attempt(seen):
            async with self._slots:
                try:
                    async with asyncio.timeout(self._job_timeout):
                        await action(seen)
                except* (UnspoolError, TimeoutError) as errors:
                    seen.error = f"{action.__name__} raised {errors.exceptions[0]!r}"

        await asyncio.gather(*(attempt(s) for s in self._sightings.values() if not s.error))

    async def _follow(self, seen):
        job = seen.case.job
        await self._client.submit(job)
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(self._keep_resuming(seen))
            tasks.create_task(self._submit_again(seen))
            if job.metadata["number"] % 20 == 0:
                tasks.create_task(self._try_as_a_stranger(seen))
            if seen.case.cancel_after is not None:
                tasks.create_task(self._cancel(seen))
            result = tasks.create_task(self._other_client.result(job.id))
            seen.live = [item async for item in self._client.events(job.id)]
        seen.result = result.result()
        if job.metadata["number"] % 3 == 1:
            await self._look_back(seen)
            await self._client.delete(job.id)

    async def _keep_resuming(self, seen):
        """Go away after every few events, and come back through either client."""
        rng = random.Random(f"{self._seed}/{seen.case.job.metadata}")
        while True:
            client, wanted = rng.choice([self._client, self._other_client]), rng.randint(1, 12)
            cursor = seen.resuming[-1][0] if seen.resuming else None
            async with aclosing(client.events(seen.case.job.id, cursor)) as events:
                async for item in events:
                    seen.resuming.append(item)
                    if not (wanted := wanted - 1):
                        break
                else:
                    return

    async def _submit_again(self, seen):
        await self._other_client.submit(seen.case.job)
        try:
            await self._other_client.submit(msgspec.structs.replace(seen.case.job, seed=1))
        except JobConflict:
            seen.other_body_was_refused = True

    async def _cancel(self, seen):
        await asyncio.sleep(seen.case.cancel_after)
        seen.cancel_ended_it = await self._client.cancel(seen.case.job.id)

    async def _look_back(self, seen):
        if seen.late:  # and it has been deleted since
            return
        job_id, shard = seen.case.job.id, self._deployment.shard_of(seen.case.job.id)
        await self._client.submit(seen.case.job)  # which must not reopen it
        seen.late = [item async for item in self._client.events(job_id)]
        seen.late_result = await self._client.result(job_id)
        keys = shard.job_key(job_id), shard.tokens_key(job_id), shard.events_key(job_id)
        seen.expiries = [await shard.call("TTL", key) for key in keys]

    def _report(self, status, subscribers_killed):
        violations = [
            f"Promise {number}, {job_id}: {how}."
            for job_id, seen in self._sightings.items()
            for number, how in broken_promises(seen)
        ]
        violations += [
            f"Promise {number}, {each.job_id}: {how}."
            for each in self._conversations
            for number, how in dialects.broken_promises(each)
        ]
        results = [seen.result for seen in self._sightings.values() if seen.result]
        # A tenant's totals are exact, and none of its jobs is still counted against its quotas.
        for tenant in (each for each in status.tenants if each.name in self._tenants):
            own = [result for result in results if result.tenant == tenant.name]
            expected = len(own), sum(result.usage.completion_tokens for result in own), 0, 0
            counted = (
                sum(tenant.jobs.values()),
                tenant.completion_tokens,
                tenant.queued,
                tenant.running,
            )
            if counted != expected:
                violations.append(f"Promise 9, {tenant.name}: counted {counted}, not {expected}.")
        endings = Counter(each.error.code if each.error else each.status for each in results)
        versions = Counter("+".join(dict.fromkeys(each.model_versions)) for each in results)
        kept = sum(cache.turns_kept for cache in status.caches)
        continued = sum(result.attempts > 1 for result in results)
        return Report(violations, endings, continued, versions, kept, subscribers_killed)


async def _connects(client):
    """A client's first connection is tried only once, and a fault may be under way."""
    with suppress(Unavailable):
        await client.delete("none")
        return True
