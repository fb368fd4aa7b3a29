"""Gateways for tests: on the test's own event loop, or as a process."""

import asyncio
import json
import re
from contextlib import aclosing, asynccontextmanager

from tests.support.servers import wait_until
from unspool.broker.store.deployment import Deployment
from unspool_workers.gateway.app import Access
from unspool_workers.gateway.keys import Keys
from unspool_workers.gateway.server import Gateway, bound_socket


@asynccontextmanager
async def running_gateway(redis_url, api_keys=(), tenants=None, worker_wait=60, **access):
    keys = Keys(api_keys, tenants)
    with bound_socket("127.0.0.1", 0) as listener:
        async with aclosing(
            await Deployment.connect(redis_url, None, first_retry_for=30)
        ) as deployment:
            gateway = Gateway(deployment, listener, Access(keys, **access), worker_wait=worker_wait)
            task = asyncio.create_task(gateway.run())
            await asyncio.sleep(0)  # by which time it listens
            try:
                yield gateway
            finally:
                gateway.stop()
                await task


async def url_of(process, timeout=60):
    """Wait until a `gateway` or `serve` process listens."""

    def announced():
        assert process.poll() is None, process.log.read_text()
        return re.search(r"gateway is at (\S+)/v1", process.log.read_text())

    return (await wait_until(announced, timeout))[1]


def ask(text, **fields):
    return {"model": "echo", "messages": [{"role": "user", "content": text}], **fields}


def events_in(stream_text):
    """The cursor and the event of each message in a stream of job events."""
    found = re.findall(r"^id: (.*)\ndata: (.*)\n\n", stream_text, re.MULTILINE)
    return [(cursor, json.loads(data)) for cursor, data in found]


def content_of(events):
    return "".join(event["text"] for _, event in events if event["type"] == "content")


def job_ids(server):
    return sorted(key.decode().split(":job:")[1] for key in server.redis.keys("*:job:*"))


async def wait_for_state(client, job_id, state):
    async def has_it():
        return await client.status(job_id) == state

    await wait_until(has_it)
