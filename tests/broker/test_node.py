"""One Redis server's connections."""

import asyncio

from unspool.broker.driver.node import Node


async def test_a_reply_that_came_unasked_is_not_given_to_a_later_command(server):
    node = Node({"host": "127.0.0.1", "port": server.port})
    try:
        await node.execute("SUBSCRIBE", "one", "two")  # this has two replies, and one is read
        await asyncio.sleep(0.1)
        assert [await node.execute("ECHO", word) for word in "ab"] == [b"a", b"b"]
    finally:
        await node.aclose()
