"""Which formats are picked. Each template here is only the part of one that matters."""

import pytest

from unspool.parsing.formats import detect_formats, find_formats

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
        ("/m deepseek_v4", "｜DSML｜tool_calls>", "", ("deepseek_v4", "deepseek_v4")),
        ("LFM2.5 lfm2", "<think> <|tool_call_start|>", "", ("ripple", "lfm2")),
        ("/m granite", "<|tool_call|> <|start_of_role|>", "", (None, "granite")),
        ("/m gpt2", "{{ messages }}", "", (None, None)),
    ],
)  # fmt: skip
def test_formats_are_picked_from_the_config_and_the_template(identity, template, prompt, expected):
    assert detect_formats(identity, template, lambda **switches: prompt) == expected


@pytest.mark.parametrize(
    "template",
    [
        "<｜ACML｜tool_calls>",
        "<acme:tool_call><function=f><parameter=",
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


# What vLLM 0.35 registers.
VLLMS_TOOL_NAMES = """
    apertus beam cohere_command3 cohere_command4 deepseek_v3 deepseek_v31 deepseek_v32 deepseek_v4
    deepseek_v41 dots ernie45 functiongemma gemma4 gigachat3 glm45 glm47 granite granite-20b-fc
    granite4 granite_toolcall_parser hermes hf hunyuan_a13b hy_v3 hy_v4 inkling internlm k2_horizon
    kimi_k2 kimi_k3 lfm2 ling3 llama3_json llama4_json llama4_pythonic longcat mimo minicpm5
    minimax_m2 minimax_m3 mistral muse muse_glimmer musespark olmo3 openai phi4_mini_json plamo3
    poolside_v1 pythonic qwen3_coder qwen3_json qwen3_xml ripple seed_oss step3 step3p5 step5 xlam
    zaya zaya_xml
"""
VLLMS_REASONING_NAMES = """
    beam cohere_command3 cohere_command4 deepseek_r1 deepseek_v3 deepseek_v4 deepseek_v41 ernie45
    gemma4 glm45 glm47 granite granite_thinking_parser hf holo2 hunyuan_a13b hy_v3 hy_v4 inkling
    k2_horizon kimi_k2 kimi_k3 ling3 mimo minicpmv minimax_m2 minimax_m2_append_think minimax_m3
    mistral muse muse_glimmer musespark nemotron_v3 olmo3 openai_gptoss plamo3 poolside_v1 qwen3
    ripple seed_oss step3 step3p5 step5 zaya
"""


def test_every_name_of_vllms_is_known():
    pairs = [(name, None) for name in VLLMS_REASONING_NAMES.split()]
    pairs += [(None, name) for name in VLLMS_TOOL_NAMES.split()]
    assert len(pairs) == 44 + 61
    for pair in pairs:
        if {"hf", "beam"} & set(pair):
            with pytest.raises(ValueError, match="response_template"):
                find_formats(*pair)
        else:
            assert find_formats(*pair)[pair[0] is None]


@pytest.mark.parametrize(
    ("aliases", "names"),
    [
        (("glm47", "glm47"), ("glm45", "glm47")),
        ((None, "llama4_json"), (None, "llama3_json")),
        ((None, "llama4_pythonic"), (None, "pythonic")),
        ((None, "qwen3_json"), (None, "hermes")),
        ((None, "qwen3_xml"), (None, "qwen3_coder")),
    ],
)
def test_vllms_other_names_give_the_same_formats(aliases, names):
    assert find_formats(*aliases) == find_formats(*names)
