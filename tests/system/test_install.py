"""The package as a user gets it: built, and installed outside the checkout."""

import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

from tests.support.servers import ROOT

pytestmark = pytest.mark.slow

UV = shutil.which("uv") or Path(sys.executable).with_name("uv")


def run(*command, cwd):
    return subprocess.run(list(map(str, command)), cwd=cwd, capture_output=True, text=True)


@pytest.mark.timeout(600)
def test_the_wheel_holds_every_file_and_runs_on_its_base_dependencies(tmp_path):
    def uv(*arguments):
        done = run(UV, *arguments, cwd=tmp_path)
        assert done.returncode == 0, done.stderr

    uv("build", "--wheel", "--out-dir", tmp_path, ROOT)
    (wheel,) = tmp_path.glob("*.whl")
    sources = {
        str(path.relative_to(ROOT / top))
        for top in ("schemas", "pipeline", "workers")
        for path in (ROOT / top).rglob("*.*")
        if path.is_file() and "__pycache__" not in path.parts and not path.name.startswith(".")
    }
    with zipfile.ZipFile(wheel) as archive:
        assert sources <= set(archive.namelist())

    uv("venv", "--python", sys.executable, "env")
    uv("pip", "install", "--python", "env", "-c", ROOT / "constraints.txt", wheel)
    unspool = tmp_path / "env/bin/unspool"
    echoed = run(unspool, "run", "--engine", "echo", "Name one colour.", cwd=tmp_path)
    assert (echoed.returncode, echoed.stdout) == (0, "Name one colour.\n")
    refused = run(unspool, "run", "Name one colour.", cwd=tmp_path)
    assert refused.returncode == 1 and "pip install 'unspool[torch]'" in refused.stderr
