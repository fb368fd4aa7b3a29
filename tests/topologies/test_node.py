import asyncio
from contextlib import aclosing

from unspool.broker.node import Node


async def test_in_a_burst_commands_get_a_connection_in_turn(server):
    async def take_two_turns(node):
        return await node.execute("INCR", "turns"), await node.execute("INCR", "turns")

    async with aclosing(Node({}, ("127.0.0.1", server.port))) as node:
        turns = await asyncio.gather(*(take_two_turns(node) for _ in range(100)))

    assert min(second for _, second in turns) > 90
