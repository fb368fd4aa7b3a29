"""The package as a user gets it: built, and installed outside the checkout."""

import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import httpx2
import pytest

from tests.support.gateway import url_of
from tests.support.servers import ROOT, SMALL_MODEL

pytestmark = pytest.mark.slow

UV = shutil.which("uv") or Path(sys.executable).with_name("uv")


def run(*command, cwd):
    return subprocess.run(list(map(str, command)), cwd=cwd, capture_output=True, text=True)


def uv(*arguments, cwd):
    done = run(UV, *arguments, cwd=cwd)
    assert done.returncode == 0, done.stderr


def built_wheel(folder):
    uv("build", "--wheel", "--out-dir", folder, ROOT, cwd=folder)
    (wheel,) = folder.glob("*.whl")
    return wheel


def installed(requirement, folder):
    """The `unspool` command of a new environment."""
    uv("venv", "--python", sys.executable, "env", cwd=folder)
    uv("pip", "install", "--python", "env", "-c", ROOT / "constraints.txt", requirement, cwd=folder)
    return folder / "env/bin/unspool"


@pytest.mark.timeout(600)
def test_the_wheel_holds_every_file_and_runs_on_its_base_dependencies(tmp_path):
    wheel = built_wheel(tmp_path)
    sources = {
        str(path.relative_to(ROOT / top))
        for top in ("schemas", "pipeline", "workers")
        for path in (ROOT / top).rglob("*.*")
        if path.is_file() and "__pycache__" not in path.parts and not path.name.startswith(".")
    }
    with zipfile.ZipFile(wheel) as archive:
        assert sources <= set(archive.namelist())

    unspool = installed(wheel, tmp_path)
    echoed = run(unspool, "run", "--engine", "echo", "Name one colour.", cwd=tmp_path)
    assert (echoed.returncode, echoed.stdout) == (0, "Name one colour.\n")
    refused = run(unspool, "run", "Name one colour.", cwd=tmp_path)
    assert refused.returncode == 1 and "pip install 'unspool[torch]'" in refused.stderr


@pytest.mark.install
@pytest.mark.timeout(900)
@pytest.mark.parametrize("source", ["wheel", "git"])
async def test_an_install_serves_a_real_model_and_the_dashboard(source, processes, tmp_path):
    url = built_wheel(tmp_path).as_uri() if source == "wheel" else f"git+{ROOT.as_uri()}"
    unspool = installed(f"unspool[torch] @ {url}", tmp_path)
    server = processes.start("serve", SMALL_MODEL, "--port", 0, program=[unspool], PYTHONPATH="")
    question = {"role": "user", "content": "What is the capital of France?"}
    request = {"model": SMALL_MODEL, "messages": [question], "temperature": 0, "max_tokens": 12}
    with httpx2.Client(base_url=await url_of(server, 300), timeout=100, trust_env=False) as http:
        reply = http.post("/v1/chat/completions", json=request).json()
        assert "Paris" in reply["choices"][0]["message"]["content"]
        assert "main.js" in http.get("/ui", follow_redirects=True).text
        assert "javascript" in http.get("/ui/main.js").headers["content-type"]
