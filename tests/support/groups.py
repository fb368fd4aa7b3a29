"""Subscribing in tests."""

import asyncio
from contextlib import aclosing

from tests.support.servers import wait_until
from unspool.broker.client.groups import Groups
from unspool.broker.store.group_scripts import GroupId
from unspool_schemas.groups import GroupSettings


async def make_group(deployment, name, owner="", **settings):
    asked = GroupSettings(group=name, **settings)
    await Groups(deployment).join(GroupId(owner, name), asked, deployment.shards)


async def take(client, group, count, **options):
    """The group's next deliveries, acknowledged."""
    taken = []
    async with asyncio.timeout(30), aclosing(client.subscribe(group, **options)) as deliveries:
        while len(taken) < count:
            taken.append(await anext(deliveries))
            await taken[-1].ack()
    return taken


async def texts(client, group, count, **options):
    return [each.result.content for each in await take(client, group, count, **options)]


async def figures(deployment, name):
    """Its waiting, pending, parked and missed deliveries."""
    status = await Groups(deployment).status(GroupId("", name))
    return status.waiting, status.pending, status.parked, status.missed


async def until_figures(deployment, name, *expected):
    async def has_them():
        return await figures(deployment, name) == expected

    await wait_until(has_them)
