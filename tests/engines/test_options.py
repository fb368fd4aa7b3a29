"""Choosing an engine, and what is passed through to vLLM."""

import subprocess
import sys

import click
import pytest

from unspool_workers.cli import main
from unspool_workers.cli.generator_options import read_generator_options
from unspool_workers.engines import loading
from unspool_workers.engines.options import EngineOptions
from unspool_workers.runtime.errors import SetupError


def parsed(command, line):
    return main.commands[command].make_context(command, line.split()).params


@pytest.mark.parametrize("command", ["generator", "serve", "run"])
def test_unknown_options_go_to_vllm_with_their_values(command):
    theirs = "-tp 2 --enforce-eager --seed -1 --cudagraph-capture-sizes 1 2 --quantization=fp8"
    given = parsed(command, f"name --engine vllm {theirs} --max-num-seqs=3 -cc.mode 0 --dtype auto")
    assert given["vllm_arguments"] == (*theirs.split(), "-cc.mode", "0")
    assert (given.get("prompt") or given["model"], given["max_num_seqs"]) == ("name", 3)


def test_a_value_or_a_prompt_that_looks_like_an_option_is_not_passed_through():
    given = parsed("run", "--engine echo --model -odd -- --prompt")
    assert (given["model"], given["prompt"], given["vllm_arguments"]) == ("-odd", "--prompt", ())


@pytest.mark.parametrize("engine", ["echo", "torch", "openai"])
def test_other_engines_name_a_mistyped_option(engine):
    with pytest.raises(click.NoSuchOption) as error:
        parsed("generator", f"--leese 3 name --engine {engine}")
    assert (error.value.option_name, error.value.possibilities[0]) == ("--leese", "--lease")


def test_our_own_options_cannot_reach_vllm_in_its_other_spelling():
    with pytest.raises(click.NoSuchOption, match="--max_num_seqs"):
        parsed("generator", "name --engine vllm --max_num_seqs 3")


def test_a_model_after_vllms_options_is_told_where_to_stand():
    with pytest.raises(click.UsageError, match="before"):
        parsed("generator", "--engine vllm --enforce-eager name")


@pytest.mark.parametrize(
    ("has_vllm", "gpus", "engine"), [(True, 1, "vllm"), (True, 0, "torch"), (False, 1, "torch")]
)
@pytest.mark.model
def test_vllm_is_the_default_where_it_has_a_gpu(monkeypatch, has_vllm, gpus, engine):
    monkeypatch.setattr(loading, "find_spec", lambda name: has_vllm or name != "vllm")
    monkeypatch.setattr("torch.cuda.device_count", lambda: gpus)
    assert parsed("generator", "name")["engine"] == engine


def test_help_needs_no_torch():
    program = (
        "import sys; sys.modules['torch'] = None; from unspool_workers.cli import main; main()"
    )
    shown = subprocess.check_output([sys.executable, "-c", program, "generator", "--help"])
    assert b"--upstream" in shown


@pytest.mark.parametrize(
    ("engine", "options", "cure"),
    [
        ("openai", {}, "Add --upstream"),
        ("openai", {"upstream": "x", "logits_processors": ("a:B",)}, "Drop --logits-processors"),
        ("openai", {"upstream": "x", "dtype": "float16"}, "Drop --dtype"),
        pytest.param("openai", {"upstream": "127.0.0.1:1"}, "a URL like", marks=pytest.mark.model),
        pytest.param(
            "openai",
            {"upstream": "http://me:secret@127.0.0.1:1"},
            "Use --upstream-api-key",
            marks=pytest.mark.model,
        ),
        ("torch", {"upstream": "x"}, "Add --engine openai"),
        ("vllm", {"device": "cuda:1"}, "CUDA_VISIBLE_DEVICES"),
    ],
)
async def test_an_option_that_cannot_apply_is_refused(engine, options, cure):
    with pytest.raises(SetupError, match=cure):
        await loading.load_engine(EngineOptions(model="name", engine=engine, **options))


def options_from(line):
    return read_generator_options("name", parsed("generator", f"name {line}")).engine


def test_the_cache_size_is_read_as_vllm_reads_it_and_still_reaches_vllm():
    for text, size in (("4096", 4096), ("2k", 2000), ("1.5G", 3 << 29)):
        options = options_from(f"--engine torch --kv-cache-memory-bytes {text}")
        assert options.kv_cache_memory_bytes == size
    options = options_from("--engine vllm -tp 2 --kv-cache-memory-bytes 1M")
    assert options.vllm_arguments == ("-tp", "2", "--kv-cache-memory-bytes", "1048576")
    for text in ("0", "lots", "4GB"):
        with pytest.raises(click.BadParameter, match="such as 500M"):
            options_from(f"--engine torch --kv-cache-memory-bytes {text}")
    with pytest.raises(SetupError, match="Drop --kv-cache-memory-bytes"):
        options_from("--engine echo --kv-cache-memory-bytes 1G")
