"""Finding the operator's processors, and naming the one that is wrong."""

import pytest
import torch

from tests.support.plugins import write_package
from unspool_workers.logits import ProcessorConfig
from unspool_workers.logits.chain import ProcessorChain
from unspool_workers.logits.loading import check_importable, load_processors
from unspool_workers.runtime.errors import SetupError

pytestmark = pytest.mark.model

CONFIG = ProcessorConfig(tokenizer=None, vocab_size=12, stop_token_ids=(0,), max_num_seqs=8)
GROUP = "[unspool.logits_processors]\n"
SOURCE = """\
from unspool_workers.logits import AdapterLogitsProcessor

class Good(AdapterLogitsProcessor):
    def new_req_logits_processor(self, params): ...
class Raising(Good):
    def __init__(self, *arguments): open("/no/words.txt")
class NoArguments(Good):
    def __init__(self): ...
class Unfinished(AdapterLogitsProcessor): ...
class Unported(type("LogitsProcessor", (), {"__module__": "vllm.v1.sample"})): ...
Made = type(Good)("Unnamed", (Good,), {"__module__": __name__})
INSTANCE = Good(None, None, False)
"""
FAULTS = [
    ("nowhere:Thing", "cannot be loaded: ModuleNotFoundError"),
    ("acme:Missing", "cannot be loaded: AttributeError"),
    ("acme:INSTANCE", "Name a class that derives from it"),
    ("json:JSONDecoder", "is not a subclass of unspool_workers.logits.LogitsProcessor"),
    ("acme:Unported", "Change its imports from vllm to unspool_workers.logits"),
    ("vllm.nowhere:Thing", "Change its imports from vllm to unspool_workers.logits"),
    ("acme:Unfinished", "is abstract. Define `new_req_logits_processor`"),
    ("acme:Raising", "'/no/words.txt' (line 6 of acme)"),
    ("acme:NoArguments", "the arguments `config, device, is_pin_memory`"),
]


def refusal(*names):
    with pytest.raises(SetupError) as error:
        ProcessorChain(CONFIG, torch.device("cpu"), load_processors(names))
    return str(error.value)


def test_processors_load_by_entry_point_and_by_name_and_only_once(install):
    install("acme", GROUP + "mine = acme:Good", SOURCE)
    loaded = load_processors(["examples.no_repeats:NoRepeats", "acme:Good"])
    assert [kind.__name__ for kind in loaded] == ["Good", "NoRepeats"]


@pytest.mark.parametrize(("target", "words"), FAULTS)
def test_a_bad_entry_point_is_named_with_its_package_and_the_cure(install, target, words):
    install("acme", f"{GROUP}mine = {target}", SOURCE)
    message = refusal()
    assert f"`mine = {target}` in [unspool.logits_processors] of the package acme 1.0" in message
    assert words in message and message.endswith("or uninstall the package.")


@pytest.mark.parametrize(("target", "words"), [*FAULTS, ("a b", "Give it as module:Class")])
def test_a_bad_processor_in_the_flag_is_named_with_the_cure(install, target, words):
    install("acme", "", SOURCE)
    message = refusal(target)
    assert message.startswith(f"The logits processor `{target}` ")
    assert words in message and message.endswith("or take it out of --logits-processors.")


def test_two_entry_points_of_one_name_are_both_named(install):
    for package in ("acme", "rival"):
        install(package, f"{GROUP}mine = {package}:Good", SOURCE)
    message = refusal()
    assert "package acme 1.0" in message and "package rival 1.0" in message
    assert "Rename one of them" in message


def test_a_class_that_vllms_workers_could_not_import_is_named(install):
    install("acme", GROUP + "mine = acme:Made", SOURCE)
    made, good = load_processors(["acme:Good"])
    check_importable(good)
    with pytest.raises(SetupError, match=r"`mine = acme:Made`.*at the top level of a module"):
        check_importable(made)


@pytest.mark.slow
@pytest.mark.parametrize("command", ["generator m", "serve m --port 0", "run Hi --model m"])
def test_a_command_says_so_without_a_traceback(processes, tmp_path, command):
    write_package(tmp_path, "acme", GROUP + "mine = acme:Unfinished", SOURCE)
    ended = processes.run(*command.split(), "--engine", "torch", PYTHONPATH=str(tmp_path))
    assert ended.returncode == 1 and "Traceback" not in ended.stderr
    assert "Error: The logits processor `mine = acme:Unfinished`" in ended.stderr
