import psutil
import redis

from tests.support import wait_until
from unspool_workers.local_redis import is_listening, redis_server


async def test_its_own_redis_comes_back_after_a_kill_and_stops_with_its_owner(tmp_path_factory):
    socket_path = tmp_path_factory.mktemp("own") / "r.sock"
    with redis_server(socket_path, "--appendonly", "yes") as url:
        with redis.from_url(url, protocol=2) as server:
            server.set("kept", "yes")
            first = psutil.Process(server.info()["process_id"])
        first.kill()
        await wait_until(lambda: not first.is_running() and is_listening(socket_path))
        with redis.from_url(url, protocol=2) as server:
            await wait_until(lambda: not server.info()["loading"])
            assert server.get("kept") == b"yes"
    assert not is_listening(socket_path)
