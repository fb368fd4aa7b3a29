"""A TCP proxy in front of a test's own Redis, which can lose what a network loses."""

import asyncio
from contextlib import suppress

import hiredis


class Proxy:
    def __init__(self, port):
        self.port = port  # where Redis is; a test changes it to fail over
        self.is_down = False
        self.loses_reply = lambda command: False  # sees every command, as a list of bytes
        self.withholds = lambda command: False  # such a command gets neither to Redis nor a reply
        self._connections = set()

    async def __aenter__(self):
        self._server = await asyncio.start_server(self._serve, "127.0.0.1", 0)
        self.url = f"redis://127.0.0.1:{self._server.sockets[0].getsockname()[1]}"
        return self

    async def __aexit__(self, *exception):
        self._server.close()
        self.is_down = True
        self.drop_connections()
        while self._connections:
            await asyncio.sleep(0.01)

    def record_commands(self):
        """Return a list that gets every later command. From now on, no reply is lost."""
        commands = []
        self.loses_reply = commands.append
        return commands

    def drop_connections(self):
        for writer in self._connections:
            writer.transport.abort()

    async def _serve(self, from_client, to_client):
        self._connections.add(to_client)
        try:
            if not self.is_down:
                with suppress(OSError):
                    await self._relay(from_client, to_client)
        finally:
            to_client.transport.abort()
            self._connections.discard(to_client)

    async def _relay(self, from_client, to_client):
        from_redis, to_redis = await asyncio.open_connection("127.0.0.1", self.port)
        is_losing = False

        async def relay_replies():
            with suppress(OSError):
                while (data := await from_redis.read(1 << 16)) and not is_losing:
                    if not to_client.is_closing():
                        to_client.write(data)
            to_client.transport.abort()

        replies, commands = asyncio.create_task(relay_replies()), hiredis.Reader()
        try:
            while data := await from_client.read(1 << 16):
                commands.feed(data)
                while command := commands.gets():
                    is_losing |= bool(self.loses_reply(command))
                    if not self.withholds(command) and not to_redis.is_closing():
                        to_redis.write(hiredis.pack_command(tuple(command)))
        finally:
            replies.cancel()
            to_redis.close()


def runs(command, script):
    """Whether a command runs this script, by its hash or by its source."""
    return command[0].startswith(b"EVAL") and command[1].decode() in (script.sha, script.source)


def arguments_of(command, script):
    """The named arguments in a command that runs this script."""
    return dict(zip(script.parameters, command[4:], strict=False))
