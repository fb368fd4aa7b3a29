import re
import runpy
import subprocess
import sys

import pytest

from tests.support.servers import ROOT

pytestmark = pytest.mark.slow

DEMO = ROOT / "examples" / "failover.py"


def test_the_demo_shows_one_sentence_around_a_kill():
    command = [sys.executable, DEMO, "--engine", "echo", "--lease", "1"]
    demo = subprocess.run(command, capture_output=True, text=True, timeout=120)

    assert demo.returncode == 0, demo.stderr
    before, after = re.split(r"\[kill -9 \d+\]", demo.stdout)
    assert runpy.run_path(str(DEMO))["PROMPTS"]["echo"] in before + after
    assert "full stop" in after and re.search(r"[2-9] generators", after)
