"""The Redis that `unspool serve` keeps in the user's data folder."""

import errno
import os
import random
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from threading import Barrier

import psutil
import pytest
import redis

from tests.support.fleet import logged
from tests.support.gateway import url_of
from tests.support.servers import Processes, echo_job, echo_pipeline, have_ended, wait_until
from unspool import Client, Unavailable
from unspool_workers.local_redis import durable_redis, is_listening
from unspool_workers.runtime.errors import SetupError

SERVE = ("serve", "echo", "--engine", "echo", "--port", 0)
HOLDS_REDIS = """
import time
from unspool_workers.local_redis import durable_redis
with durable_redis():
    print("ready", flush=True)
    time.sleep(600)
"""
# Short, since Redis compresses longer strings when it rewrites its file.
SECRET = "my-private-words"
needs_root = pytest.mark.skipif(os.geteuid() != 0, reason="needs root")


@pytest.fixture
async def folder(monkeypatch):
    with TemporaryDirectory() as home:  # pytest's own are too long for a socket's path
        monkeypatch.setenv("XDG_DATA_HOME", home)
        yield Path(home) / "unspool"
        await wait_until(lambda: not is_listening(Path(home) / "unspool/redis.sock"))


@pytest.fixture
def shell(folder, tmp_path):
    with Processes("", tmp_path) as processes:
        yield processes


@pytest.fixture
def small_disk(folder):
    command = ["mount", "-t", "tmpfs", "-o", "size=2m", "tmpfs", folder.parent]
    if subprocess.run(command, capture_output=True).returncode:
        pytest.skip("cannot mount a tmpfs")
    yield folder.parent
    subprocess.run(["umount", "--lazy", folder.parent], check=True)


def ask_redis(folder, *command):
    """The reply, or None while Redis is away."""
    with (
        suppress(redis.ConnectionError),
        redis.Redis(unix_socket_path=str(folder / "redis.sock"), protocol=2, retry=None) as server,
    ):
        return server.execute_command(*command)


def server_process(folder):
    return psutil.Process(ask_redis(folder, "INFO")["process_id"])


def is_on_disk(folder, text):
    while True:
        with suppress(FileNotFoundError):  # a rewrite has just ended
            return any(text.encode() in f.read_bytes() for f in folder.rglob("*") if f.is_file())


async def until_first_rewrite_ends(folder):
    await wait_until(lambda: ask_redis(folder, "INFO")["aof_rewrites"])
    await wait_until(lambda: not ask_redis(folder, "INFO")["aof_rewrite_in_progress"])


async def holder(shell):
    process = shell.start(program=[sys.executable, "-c", HOLDS_REDIS])
    await logged(process, "ready")
    return process


async def plain_server(folder):
    """A server on the folder that takes no lock, never rewrites, and lets everyone read."""
    folder.mkdir(exist_ok=True)
    folder.chmod(0o755)
    command = ["redis-server", "--port", "0", "--unixsocket", folder / "redis.sock", "--save", ""]
    command += ["--dir", folder, "--appendonly", "yes", "--logfile", "redis.log"]
    server = subprocess.Popen(command, umask=0o022)
    await wait_until(lambda: ask_redis(folder, "PING"))
    return server


@pytest.mark.parametrize(("variable", "limit"), [("", 2 * 2**30), ("300MB", 300 * 2**20)])
def test_it_syncs_every_write_and_has_a_memory_limit(folder, monkeypatch, variable, limit):
    monkeypatch.setenv("UNSPOOL_REDIS_MAXMEMORY", variable)
    with durable_redis():
        assert ask_redis(folder, "CONFIG GET", "appendfsync", "maxmemory", "maxmemory-policy") == {
            "appendfsync": "always",
            "maxmemory": str(limit),
            "maxmemory-policy": "noeviction",
        }
    assert not is_listening(folder / "redis.sock")


def test_a_bad_memory_limit_is_named(folder, monkeypatch):
    monkeypatch.setenv("UNSPOOL_REDIS_MAXMEMORY", "plenty")
    with pytest.raises(SetupError, match=r"UNSPOOL_REDIS_MAXMEMORY .* 8gb"), durable_redis():
        pass


@pytest.mark.slow
async def test_a_full_disk_is_reported_and_loses_no_accepted_job(folder, small_disk, shell):
    rng, accepted = random.Random(0), {}

    def fill():
        with pytest.raises(OSError) as raised:
            (small_disk / "filler").write_bytes(bytes(4 * 2**20))
        assert raised.value.errno == errno.ENOSPC

    async def submit_until_refused():
        async with Client(reconnect_for=0) as client:
            with pytest.raises(Unavailable):
                while True:
                    text = rng.randbytes(100).hex()
                    accepted[await client.submit(echo_job(text))] = text

    first = shell.start(*SERVE)
    await url_of(first)
    (small_disk / "filler").write_bytes(bytes(2 * 2**20 - 100_000))
    await submit_until_refused()
    fill()
    await logged(first, "the disk is full")
    first.terminate()
    assert first.wait(90) == 1
    assert "the disk is full" in first.log.read_text().splitlines()[-1]

    (small_disk / "filler").unlink()
    second = shell.start(*SERVE)
    await url_of(second)
    async with Client() as client:
        accepted[await client.submit(echo_job("afterwards"))] = "afterwards"
        assert {job: (await client.result(job)).content for job in accepted} == accepted
    assert len(accepted) > 5
    second.terminate()
    assert second.wait(90) == 0


async def test_a_deleted_job_leaves_the_disk_at_the_stop(folder):
    with durable_redis() as url:
        await until_first_rewrite_ends(folder)
        async with echo_pipeline(url), Client(url) as client:
            await client.result(job := await client.submit(echo_job(SECRET)))
            await client.delete(job)
        assert is_on_disk(folder, SECRET)
    assert not is_on_disk(folder, SECRET)


@pytest.mark.slow
async def test_an_expired_job_leaves_the_disk_under_any_prefixs_retention(folder, monkeypatch):
    monkeypatch.setenv("UNSPOOL_PREFIX", "brief")
    with durable_redis() as url:
        async with echo_pipeline(url) as deployment, Client(url) as client:
            await deployment.configure(retention_batch=1, retention_unread=1)
            await client.submit(echo_job(SECRET, lane="batch"))
            await wait_until(lambda: not ask_redis(folder, "KEYS", "*:job:*"))
            await wait_until(lambda: not is_on_disk(folder, SECRET))


@pytest.mark.slow
async def test_a_start_makes_the_folder_private_keeps_its_jobs_and_erases_dead_data(folder):
    url = f"unix://{folder}/redis.sock"
    with await plain_server(folder) as server:
        async with echo_pipeline(url), Client(url) as client:
            kept, deleted = [await client.submit(echo_job(text)) for text in ("kept", SECRET)]
            await client.result(kept), await client.result(deleted)
            await client.delete(deleted)
        async with Client(url) as client:
            queued = await client.submit(echo_job("queued"))
        # Among so many keys that live on, Redis itself takes minutes to find the expired ones.
        script = "for i = 1, 50000 do redis.call('SET', i, '', 'EX', 9999) end"
        ask_redis(folder, "EVAL", script, 0)
        ask_redis(folder, "SET", "expired", SECRET, "PX", 1)
        server.terminate()
    (folder / "temp-rewriteaof-123.aof").write_text(SECRET)

    with durable_redis():
        await until_first_rewrite_ends(folder)
        await wait_until(lambda: not is_on_disk(folder, SECRET))
        assert [path for path in (folder, *folder.rglob("*")) if path.stat().st_mode & 0o77] == []
        async with echo_pipeline(url), Client(url) as client:
            answers = [(await client.result(job)).content for job in (kept, queued)]
        assert answers == ["kept", "queued"]


@needs_root
@pytest.mark.parametrize("name", ["", "appendonlydir"])
def test_what_belongs_to_another_user_is_refused(folder, name):
    (folder / name).mkdir(parents=True)
    os.chown(folder / name, 65534, 65534)
    with pytest.raises(SetupError, match="belongs to another user"), durable_redis():
        pass
    assert not (folder / "redis.lock").exists()


async def test_a_server_that_holds_no_lock_is_not_joined_by_a_second(folder):
    with await plain_server(folder) as server, ExitStack() as cleanup:
        cleanup.callback(server.terminate)
        with pytest.raises(SetupError, match="--redis-url unix://"), durable_redis():
            pass


def test_a_damaged_file_stops_the_start_with_rediss_own_words(folder):
    (folder / "appendonlydir").mkdir(parents=True)
    (folder / "appendonlydir/appendonly.aof.manifest").write_text("nonsense\n")
    with pytest.raises(SetupError, match=r"did not start.*manifest"), durable_redis():
        pass


def test_users_that_start_together_share_one_server(folder):
    together = Barrier(8, timeout=60)

    def use(_):
        together.wait()
        with durable_redis():
            together.wait()
            found = [
                process
                for process in psutil.process_iter(["cwd", "ppid"])
                if process.info["cwd"] == str(folder)
            ]
            together.wait()
        pids = {process.pid for process in found}  # a rewrite runs in a child of the server
        return [process.pid for process in found if process.info["ppid"] not in pids]

    with ThreadPoolExecutor(8) as threads:
        first, *others = threads.map(use, range(8))
    assert len(first) == 1 and others == [first] * 7


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL], ids=["stopped", "killed"])
@pytest.mark.slow
async def test_it_stays_until_its_last_user_leaves(folder, shell, number):
    first, last = await holder(shell), await holder(shell)
    server = server_process(folder)
    first.send_signal(number)
    first.wait(60)
    with durable_redis():  # by now, the supervisor has seen the first one leave
        assert server_process(folder) == server
    assert server_process(folder) == server
    last.send_signal(number)
    await wait_until(lambda: not server.is_running())


@pytest.mark.slow
async def test_a_user_that_starts_while_it_stops_gets_a_working_server(folder, shell):
    leaving = await holder(shell)
    ask_redis(folder, "SET", "kept", "yes")
    await until_first_rewrite_ends(folder)
    ask_redis(folder, "CONFIG SET", "rdb-key-save-delay", 500_000)
    old = server_process(folder)
    leaving.kill()
    await wait_until(lambda: ask_redis(folder, "INFO")["aof_rewrite_in_progress"])
    with durable_redis():
        assert not old.is_running()
        assert ask_redis(folder, "GET", "kept") == b"yes"


@pytest.mark.parametrize("victim", ["Redis exited", "supervisor of Redis was killed"])
@pytest.mark.slow
async def test_it_comes_back_after_a_kill(folder, caplog, victim):
    with durable_redis():
        ask_redis(folder, "SET", "kept", "yes")
        server = server_process(folder)
        (server.parent() if "supervisor" in victim else server).kill()
        await wait_until(lambda: have_ended([server]))
        assert await wait_until(lambda: ask_redis(folder, "GET", "kept")) == b"yes"
        assert victim in caplog.text
