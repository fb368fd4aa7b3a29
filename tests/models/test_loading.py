"""Loading a model from a folder, and what is said when that fails."""

import json

import pytest

from unspool_workers.models.hf_model import HfModel
from unspool_workers.runtime.errors import SetupError

pytestmark = pytest.mark.model


def test_an_architecture_that_transformers_does_not_know_still_loads(folder):
    config = {"model_type": "newer", "text_config": {"vocab_size": 50_000}}
    (folder / "config.json").write_text(json.dumps(config | {"max_position_embeddings": 999}))
    model = HfModel(str(folder))
    assert (model.vocab_size, model.context_length) == (50_000, 999)


def test_a_template_that_cannot_be_used_names_the_cure(folder):
    with pytest.raises(SetupError, match="--chat-template"):
        HfModel(str(folder), chat_template="{% broken")
    with pytest.raises(SetupError, match="drops the messages' text"):
        HfModel(str(folder), chat_template="{{ messages[0].content[0].words }}")


def test_a_missing_folder_is_named_with_the_cure(tmp_path):
    for path in ("./nofolder", str(tmp_path / "missing")):
        with pytest.raises(SetupError, match=r"There is no folder.*or its folder"):
            HfModel(path)
