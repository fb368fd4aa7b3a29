"""Other people's programs against unspool. scripts/test-clients.sh installs them."""

import os
import subprocess

import pytest

from tests.support.servers import ROOT


@pytest.fixture
def program(tmp_path):
    """Start a program of one of the environments, with no way to the hub."""
    started = []

    def start(path, *arguments):
        log = tmp_path / f"client-{len(started)}.log"
        env = os.environ | {"HF_HUB_OFFLINE": "1", "HF_DATASETS_CACHE": str(tmp_path / "data")}
        with log.open("wb") as file:
            command = [ROOT / path, *map(str, arguments)]
            process = subprocess.Popen(command, env=env, cwd=tmp_path, stdout=file, stderr=file)
        process.log = log
        started.append(process)
        return process

    yield start
    for process in started:
        process.kill()
        process.wait()
