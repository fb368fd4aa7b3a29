"""Which formats are picked. Each template here is only the part of one that matters."""

import pytest

from unspool.parsing.formats import detect_formats

HERMES = '<tool_call>{"name": {{ name }}, "arguments": {{ arguments }}}'
LLAMA_JSON = '{"name": {{ name }}, "parameters": {{ arguments }}}'
SWITCH = "{% if enable_thinking %}<think>"


@pytest.mark.parametrize(
    ("identity", "template", "prompt", "expected"),
    [
        ("MiniMaxAI/MiniMax-M2 minimax_m2", "<minimax:tool_call>", "<think>", ("minimax_m2",) * 2),
        ("/m qwen3", HERMES + SWITCH, "", ("qwen3", "hermes")),
        ("Qwen3-4B-Instruct-2507 qwen3", HERMES + "<think>", "", (None, "hermes")),
        ("Qwen3-4B-Thinking-2507 qwen3", HERMES, "<think>\n", ("qwen3", "hermes")),
        ("Qwen3-Coder qwen3_moe", "<tool_call><function=f><parameter=", "", (None, "qwen3_coder")),
        ("Hcompany/Holo2-4B qwen3_vl", HERMES, "<think>", ("holo2", "hermes")),
        ("/m hunyuan_v1_moe", "<think> <tool_calls>[", "", ("hunyuan_a13b",) * 2),
        ("/m glm4_moe", "<think></arg_key>\n<arg_value><arg_key>", "", ("glm45", "glm45")),
        ("/m glm4_moe", "<think><arg_key></arg_key><arg_value>", "", ("glm45", "glm47")),
        ("/m deepseek_v3", "<｜tool▁sep｜>f```json", "<think>", ("deepseek_r1", "deepseek_v3")),
        ("/m deepseek_v3", "thinking <｜tool▁calls▁begin｜>", "", ("deepseek_v3", "deepseek_v31")),
        ("/m deepseek", "thinking ｜DSML｜function_calls>", "", ("deepseek_v3", "deepseek_v32")),
        ("/m kimi_k2", "<|tool_calls_section_begin|>", "", (None, "kimi_k2")),
        ("/m gpt_oss", "<|channel|>", "", ("openai_gptoss", "openai")),
        ("/m gemma4", "<|channel>thought <|tool_call>", "", ("gemma4", "gemma4")),
        ("/m mistral", "[THINK] [TOOL_CALLS]", "", ("mistral", "mistral")),
        ("/m llama", "<|start_header_id|>" + LLAMA_JSON, "", (None, "llama3_json")),
        ("/m llama", "<|start_header_id|>[func_name1(" + LLAMA_JSON, "", (None, "pythonic")),
        ("/m llama4", "<|header_start|>" + LLAMA_JSON, "", (None, "llama3_json")),
        ("/m llama4", "<|header_start|>", "", (None, "pythonic")),
        ("/m gpt2", "{{ messages }}", "", (None, None)),
    ],
)  # fmt: skip
def test_formats_are_picked_from_the_config_and_the_template(identity, template, prompt, expected):
    assert detect_formats(identity, template, lambda **switches: prompt) == expected


@pytest.mark.parametrize(
    "template",
    [
        "<｜DSML｜tool_calls>",
        "<seed:tool_call><function=f><parameter=",
        '<tool_calls>\n{"name": "f", "arguments": ',
        '<tool_call><invoke name="f">{% for key in call.arguments %}',
        "<|start_header_id|>ipython <function=f>",
    ],
)
def test_a_tool_format_that_only_looks_like_a_known_one_is_unknown(template):
    assert detect_formats("/m any", template, lambda **switches: "") == (None, None)


@pytest.mark.parametrize(
    ("unasked", "off", "on", "expected"),
    [
        ("", "<think></think>", "", "qwen3"),
        ("<think></think>\n", "<think></think>\n", "<think>", "qwen3"),
        ("", "<think></think>", "<think>", "qwen3"),
        ("", "", "<think>", "deepseek_v3"),
    ],
)
def test_a_model_that_thinks_only_if_asked_does_not_start_in_reasoning(unasked, off, on, expected):
    def prompt_with(enable_thinking=None):
        return {None: unasked, False: off, True: on}[enable_thinking]

    assert detect_formats("/m any", SWITCH, prompt_with)[0] == expected
