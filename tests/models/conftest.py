import shutil

import pytest
from huggingface_hub import snapshot_download

from tests.support.servers import SMALL_MODEL


@pytest.fixture
def folder(tmp_path):
    cached = snapshot_download(SMALL_MODEL, allow_patterns=["config.json", "tokenizer*.json"])
    return shutil.copytree(
        cached, tmp_path / "model", ignore=shutil.ignore_patterns("*.safetensors")
    )
