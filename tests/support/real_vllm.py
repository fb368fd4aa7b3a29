"""Real vLLM, set up to be small. scripts/test-vllm.sh provides the environment."""

import os
import signal
import subprocess
import sys
import time
from contextlib import suppress
from urllib.request import ProxyHandler, build_opener

from tests.support.servers import SMALL_MODEL, free_port

START_TIMEOUT = 900
BLOCK_SIZE = 32
SMALL_VLLM = (
    "--enforce-eager",
    *("--kv-cache-memory-bytes", str(128 << 20), "--gpu-memory-utilization", "0.1"),
    *("--block-size", str(BLOCK_SIZE), "--max-num-batched-tokens", "128"),
)
SHARED_OPTIONS = ("--dtype", "float32", "--max-model-len", "512", "--max-num-seqs", "4")


class VllmServe:
    """`vllm serve` on loopback, in a process group of its own."""

    def __init__(self, log, *arguments, model=SMALL_MODEL):
        port = free_port()
        self.url = f"http://127.0.0.1:{port}"
        self._command = [sys.executable, "-m", "vllm.entrypoints.cli.main", "serve", model]
        self._command += ["--host", "127.0.0.1", "--port", str(port), *arguments]
        self._log = log
        self.process = None

    def launch(self):
        with self._log.open("ab") as file:
            self.process = subprocess.Popen(
                self._command, stdout=file, stderr=file, process_group=0
            )
        return self

    def wait(self):
        give_up_at = time.monotonic() + START_TIMEOUT
        while True:
            with suppress(OSError), build_opener(ProxyHandler({})).open(f"{self.url}/health"):
                return self
            is_starting = self.process.poll() is None and time.monotonic() < give_up_at
            assert is_starting, self._log.read_text()[-4000:]
            time.sleep(0.5)

    def kill(self):
        with suppress(ProcessLookupError):
            os.killpg(self.process.pid, signal.SIGKILL)
        self.process.wait()

    def __enter__(self):
        return self.launch()

    def __exit__(self, *exception):
        self.kill()
