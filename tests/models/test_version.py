"""A model's version follows its weights, and nothing else."""

import shutil

import numpy as np
import pytest
from safetensors.numpy import save_file

from unspool_workers.models import version
from unspool_workers.models.version import weights_digest

WEIGHTS = {name: np.arange(4096, dtype=np.float32) + n for n, name in enumerate("abc")}


def saved(folder, *parts):
    folder.mkdir()
    for number, part in enumerate(parts):
        save_file(part, folder / f"model-{number}.safetensors", {"saved_in": folder.name})
    return folder


@pytest.fixture(params=[version._BUDGET, 4096], ids=["whole", "sampled"], autouse=True)
def budget(request, monkeypatch):
    monkeypatch.setattr(version, "_BUDGET", request.param)


def test_the_same_weights_give_one_digest_however_they_are_stored(tmp_path):
    one = saved(tmp_path / "one", WEIGHTS)
    split = saved(tmp_path / "split", *({name: each} for name, each in reversed(WEIGHTS.items())))
    (split / "pytorch_model.bin").write_bytes(b"another format, which is not loaded")
    assert weights_digest(one) == weights_digest(split) != ""


@pytest.mark.parametrize("name", WEIGHTS)
def test_a_fine_tune_of_any_one_tensor_changes_it(tmp_path, name):
    tuned = saved(tmp_path / "tuned", WEIGHTS | {name: WEIGHTS[name] * 1.001})
    assert weights_digest(tuned) != weights_digest(saved(tmp_path / "base", WEIGHTS))


def test_other_formats_count_too_and_no_weights_give_nothing(tmp_path):
    assert weights_digest(tmp_path) == weights_digest(tmp_path / "missing") == ""
    (file := tmp_path / "model.gguf").write_bytes(b"a" * 9000)
    before = weights_digest(tmp_path)
    assert weights_digest(shutil.copytree(tmp_path, tmp_path / "copy") / file.name) == before
    file.write_bytes(b"b" * 9000)
    assert weights_digest(tmp_path) != before
