"""The soak's consumers of all jobs: three subscriber groups and a watcher."""

import asyncio
import json
import random
import sys
from contextlib import aclosing, asynccontextmanager, suppress

import msgspec

from tests.soak.jobs import MAX_DELIVERIES
from tests.support.servers import ROOT, wait_until
from unspool import Client, Result, StreamLost, ToolCallEnd
from unspool.broker.client.groups import Groups
from unspool.broker.store.group_scripts import GroupId
from unspool_schemas.groups import GroupSettings


class Followers:
    """What they get goes into `sightings`.

    The groups on results and on calls have subscribers that keep being killed. The group on starts
    has none until `finish`, by when many of its jobs have been deleted.
    """

    def __init__(self, url, deployment, run, model, sightings, seed):
        self._model = model
        self._url, self._groups, self._sightings = url, Groups(deployment), sightings
        self._ids = {
            on: GroupId("", f"soak-{run}-{on}") for on in ("result", "tool_call_end", "started")
        }
        self._rng = random.Random(f"{seed}/subscribers")
        self._is_killing = True
        self.kills = 0

    @asynccontextmanager
    async def running(self):
        shards = self._groups.deployment.shards
        for on, group in self._ids.items():
            asked = GroupSettings(
                group=group.name,
                on=on,
                model=self._model,
                start="new",
                max_deliveries=MAX_DELIVERIES,
            )
            await self._groups.join(group, asked, shards)
        async with Client(self._url) as self._client, asyncio.TaskGroup() as tasks:
            work = [
                self._watch(),
                *map(self._keep_subscribing, ("result", "result", "tool_call_end")),
            ]
            followers = [tasks.create_task(each) for each in work]
            for shard in shards:
                await wait_until(lambda shard=shard: shard.call("EXISTS", shard.base + "watchers"))
            yield self
            for task in followers:
                task.cancel()
        for group in self._ids.values():
            await self._groups.remove(group)

    async def finish(self, timeout):
        """Wait until the groups have nothing left to deliver, and note what they parked."""
        self._is_killing = False
        late = asyncio.create_task(self._read_starts())
        with suppress(TimeoutError):  # the checker then names what is missing
            await wait_until(self._are_idle, timeout)
        late.cancel()
        for on, group in self._ids.items():
            async for each in self._groups.parked(group):
                if seen := self._sightings.get(each.job_id):
                    seen.parked[on] = each.count

    async def _are_idle(self):
        await asyncio.sleep(0.2)
        statuses = [await self._groups.status(group) for group in self._ids.values()]
        return not any(each.waiting or each.pending for each in statuses)

    async def _watch(self):
        async with aclosing(self._client.watch(model=self._model)) as events:
            async for job_id, cursor, event in events:
                if seen := self._sightings.get(job_id):
                    seen.watched.append((cursor, event))

    async def _read_starts(self):
        group = self._ids["started"].name
        while True:
            try:
                async for delivery in self._client.subscribe(group, "started", model=self._model):
                    if seen := self._sightings.get(delivery.job_id):
                        seen.delivered_events.append(delivery.event)
                    await delivery.ack()
            except StreamLost as error:
                for job_id in error.job_ids:
                    self._note({"job_id": job_id, "got": None}, "started")

    async def _keep_subscribing(self, on):
        while True:
            process = await asyncio.create_subprocess_exec(
                *(sys.executable, "-m", "tests.soak.subscriber", self._url),
                *(self._ids[on].name, on, self._model),
                cwd=ROOT,
                limit=1 << 24,  # a result with logprobs is a long line
                stdout=asyncio.subprocess.PIPE,
                stderr=asyncio.subprocess.DEVNULL,  # it exits if it starts while Redis is away
            )
            try:
                lines_left = self._rng.randint(30, 300)
                async for line in process.stdout:
                    if line.endswith(b"\n"):  # a kill can cut a line, whose delivery comes again
                        self._note(json.loads(line), on)
                    if (lines_left := lines_left - 1) == 0 and self._is_killing:
                        self.kills += 1
                        process.kill()
            finally:
                with suppress(ProcessLookupError):
                    process.kill()
                await process.communicate()

    def _note(self, line, on):
        if not (seen := self._sightings.get(line["job_id"])):
            return
        if line["got"] is None:
            seen.was_missed = True
        elif on == "result":
            seen.delivered.append(msgspec.convert(line["got"], Result))
        else:
            seen.delivered_events.append(msgspec.convert(line["got"], ToolCallEnd))
