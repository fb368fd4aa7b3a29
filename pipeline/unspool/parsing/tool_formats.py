"""The tool formats, one row each. formats.py says how a row is found."""

from dataclasses import replace

from unspool.parsing.call_objects import Keys
from unspool.parsing.families.base import ToolFormat
from unspool.parsing.families.harmony import Harmony
from unspool.parsing.families.inkling import Inkling
from unspool.parsing.families.json_calls import BareJsonArray, JsonArray, JsonObject, JsonSequence
from unspool.parsing.families.literal_calls import Gemma, Pythonic
from unspool.parsing.families.muse import Muse
from unspool.parsing.families.named_calls import Mistral, NamedJson
from unspool.parsing.families.nested_calls import NestedTags
from unspool.parsing.families.tagged_calls import Tagged
from unspool.parsing.literals import PYTHON
from unspool.parsing.row import Signature, in_template

HARMONY = Harmony(reasoning_format="openai_gptoss", signatures=in_template(r"<\|channel\|>"))
MUSE_GLIMMER = Muse(
    reasoning_format="muse_glimmer",
    default_recipient="user",
    signatures=(Signature(model="glimmer", template="<atem:function_calls>"),),
)
MUSE = Muse(
    reasoning_format="muse", aliases=("musespark",), signatures=in_template("<atem:function_calls>")
)
INKLING = Inkling(reasoning_format="inkling", signatures=in_template(r"<\|message_model\|>"))
COHERE_WRAPPER = ("<|START_{RESPONSE,TEXT}|>", "<|END_{RESPONSE,TEXT}|>")
_MINIMAX = "]<]minimax[>["
_ALSO_PARAMETERS = Keys(arguments=("arguments", "parameters"))
_EITHER_KEY = Keys(arguments=("parameters", "arguments"))


def kimi_k3_tag(side: str, element: str) -> str:
    """Some detokenizers put a space beside each special token."""
    return f"<|{side}|>{{, }}{element}{{, }}<|sep|>"


KIMI_K3_WRAPPER = (
    kimi_k3_tag("open", "response"),
    kimi_k3_tag("close", "response"),
    kimi_k3_tag("close", "message"),
)


def _dsml(block: str, space: str, signature: str) -> Tagged:
    tag = "｜DSML｜" + space
    return Tagged(
        opener=f"<{tag}{block}>",
        call=f'\n<{tag}invoke name="{{name}}">',
        parameter=f"\n<{tag}parameter" + ' name="{key}"{ string="{string}",}>',
        value_end=f"</{tag}parameter>",
        call_end=f"\n</{tag}invoke>",
        closer=f"\n</{tag}{block}>",
        has_lone_calls=True,
        signatures=in_template(signature),
    )


def _dsml_v4(block: str, space: str, signature: str) -> Tagged:
    return replace(
        _dsml(block, space, signature),
        other_value_ends=(f"<｜DSML｜{space}parameter name=", f"</｜DSML｜{space}invoke>"),
        envelope_keys=("arguments", "input"),
    )


def _qwen_xml(block: str, *aliases: str) -> Tagged:
    return Tagged(
        opener=f"<{block}>",
        call="\n<function={name}>",
        parameter="\n<parameter={key}>",
        value_end="</parameter>",
        call_end="\n</function>",
        closer=f"\n</{block}>",
        line_based=True,
        aliases=aliases,
        signatures=in_template(f"<{block}>.*<parameter="),
    )


# Whitespace in a row is how the model lays its calls out. A grammar writes exactly that whitespace,
# and a scanner accepts any.
TOOL_FORMATS: dict[str, ToolFormat] = {
    "minimax_m2": Tagged(
        opener="<minimax:tool_call>",
        call='\n<invoke name="{name}">',
        parameter='\n<parameter name="{key}">',
        value_end="</parameter>",
        call_end="\n</invoke>",
        closer="\n</minimax:tool_call>",
        signatures=in_template("<minimax:tool_call>"),
    ),
    "minimax_m3": NestedTags(
        namespace=_MINIMAX,
        opener=f"{_MINIMAX}<tool_call>",
        call=f'\n{_MINIMAX}<invoke name="{{name}}">',
        parameter=_MINIMAX + "<{key}>",
        value_end=_MINIMAX + "</{key}>",
        call_end=f"{_MINIMAX}</invoke>",
        closer=f"\n{_MINIMAX}</tool_call>",
        signatures=in_template(r"\]<\]minimax\[>\["),
    ),
    "deepseek_v41": _dsml_v4(
        "{calls,tool_calls}", " ", r"｜DSML｜.*[｜'\"}] (calls>|invoke name=)"
    ),
    "deepseek_v32": _dsml("function_calls", "", "｜DSML｜.*function_calls>"),
    "deepseek_v4": _dsml_v4("{tool_calls,toolcalls,tool}", "", "｜DSML｜.*tool_calls>"),
    "kimi_k3": Tagged(
        opener=kimi_k3_tag("open", "tools"),
        call='<|open|>call tool="{name}"{ index="{index}",}<|sep|>',
        parameter='<|open|>argument key="{key}"{ type="{type}",}<|sep|>',
        value_end=kimi_k3_tag("close", "argument"),
        other_value_ends=("<|open|>argument key=", "<|close|>call<|sep|>"),
        call_end="<|close|>call<|sep|>",
        closer=kimi_k3_tag("close", "tools"),
        has_entities=True,
        wrapper=KIMI_K3_WRAPPER,
        marks_turns=True,
        signatures=in_template(r"<\|open\|>.*<\|sep\|>"),
    ),
    "muse_glimmer": MUSE_GLIMMER,
    "muse": MUSE,
    "inkling": INKLING,
    "hy_v3": Tagged(
        opener="<tool_calls{suffix}>",
        call="\n<tool_call{suffix}>{name}<tool_sep{suffix}>",
        parameter="\n<arg_key{suffix}>{key}</arg_key{suffix}>\n<arg_value{suffix}>",
        value_end="</arg_value{suffix}>",
        call_end="\n</tool_call{suffix}>",
        closer="\n</tool_calls{suffix}>",
        signatures=in_template("<tool_sep.*<arg_key|<arg_key.*<tool_sep"),
    ),
    "hy_v4": Tagged(
        opener="<tool_calls{suffix}>",
        call="<tool_call{suffix}>{name}",
        parameter="<arg_key{suffix}>{key}</arg_key{suffix}><arg_value{suffix}>",
        value_end="</arg_value{suffix}>",
        call_end="</tool_call{suffix}>",
        closer="</tool_calls{suffix}>",
        signatures=in_template("<tool_calls.*<arg_key"),
    ),
    "k2_horizon": Tagged(
        opener="<ifm|tool_calls>",
        call="\n<ifm|tool_call>{name}",
        parameter="\n<ifm|arg_key>{key}</ifm|arg_key>\n"
        "{,<ifm|arg_type>{type}</ifm|arg_type>}<ifm|arg_value>",
        value_end="</ifm|arg_value>",
        call_end="\n</ifm|tool_call>",
        closer="\n</ifm|tool_calls>",
        json_call=("<ifm|tool_call>", "</ifm|tool_call>"),
        signatures=in_template(r"<ifm\|tool_calls>"),
    ),
    "dots": Tagged(
        opener="<dots_function_call>",
        call='\n<invoke name="{name}">',
        parameter='\n<parameter name="{key}">',
        value_end="</parameter>",
        call_end="\n</invoke>",
        closer="\n</dots_function_call>",
        json_call=("", ""),
        keys=_ALSO_PARAMETERS,
        signatures=in_template("<dots_function_call>"),
    ),
    "step3": Tagged(
        opener="<｜tool_calls_begin｜>",
        call='\n<｜tool_call_begin｜>{function<｜tool_sep｜>,}<steptml:invoke name="{name}">',
        parameter='\n<steptml:parameter name="{key}">',
        value_end="</steptml:parameter>",
        call_end="\n</steptml:invoke><｜tool_call_end｜>",
        closer="\n<｜tool_calls_end｜>",
        signatures=in_template("<steptml:invoke"),
    ),
    "minicpm5": Tagged(
        call='<function name="{name}">',
        parameter='<param name="{key}">',
        value_end="</param>",
        other_value_ends=("<param name=",),
        envelope_keys=("arguments", "properties"),
        call_end="</function>",
        has_lone_calls=True,
        has_python_values=True,
        has_cdata=True,
        signatures=in_template("<function name=.*<param name="),
    ),
    "plamo3": NamedJson(
        opener="<|plamo:begin_tool_requests:plamo|>",
        call="<|plamo:begin_tool_request:plamo|><|plamo:begin_tool_name:plamo|>{name}"
        "<|plamo:end_tool_name:plamo|><|plamo:begin_tool_arguments:plamo|>"
        "<|plamo:constrain|>json<|plamo:msg|>",
        call_end="<|plamo:end_tool_arguments:plamo|><|plamo:end_tool_request:plamo|>",
        closer="<|plamo:end_tool_requests:plamo|>",
        signatures=in_template(r"<\|plamo:.*tool_requests"),
    ),
    "solar_open": NamedJson(
        opener="<|tool_calls|>",
        call="<|tool_call:begin|>{index}<|tool_call:name|>{name}<|tool_call:args|>",
        call_end="<|tool_call:end|>",
        signatures=in_template(r"<\|tool_call:name\|>"),
    ),
    "functionary": NamedJson(
        call="<function={name}>",
        call_end="</function>",
        has_lone_calls=True,
        signatures=in_template(r"<function=\{?(example_)?function_name\}?>\{"),
    ),
    "deepseek_v3": NamedJson(
        opener="<｜tool▁calls▁begin｜>",
        call="<｜tool▁call▁begin｜>function<｜tool▁sep｜>{name}\n```json\n",
        call_end="\n```<｜tool▁call▁end｜>",
        closer="<｜tool▁calls▁end｜>",
        signatures=in_template("<｜tool▁sep｜>.{0,200}```json"),
    ),
    "deepseek_v31": NamedJson(
        opener="<｜tool▁calls▁begin｜>",
        call="<｜tool▁call▁begin｜>{name}<｜tool▁sep｜>",
        call_end="<｜tool▁call▁end｜>",
        closer="<｜tool▁calls▁end｜>",
        signatures=in_template("<｜tool▁calls▁begin｜>"),
    ),
    "kimi_k2": NamedJson(
        opener="<|tool_calls_section_begin|>",
        call="<|tool_call_begin|>{id}<|tool_call_argument_begin|>",
        call_end="<|tool_call_end|>",
        closer="<|tool_calls_section_end|>",
        has_lone_calls=True,
        signatures=in_template(r"<\|tool_calls_section_begin\|>"),
    ),
    "openai": HARMONY,
    "gemma4": Gemma(
        opener="<|tool_call>", closer="<tool_call|>", signatures=in_template(r"<\|tool_call>")
    ),
    "mistral": Mistral(opener="[TOOL_CALLS]", signatures=in_template(r"\[TOOL_CALLS\]")),
    "glm45": Tagged(
        opener="<tool_call>",
        call="{name}",
        parameter="\n<arg_key>{key}</arg_key>\n<arg_value>",
        value_end="</arg_value>",
        call_end="\n</tool_call>",
        signatures=in_template(r"</arg_key>(\n|\\n)<arg_value>"),
    ),
    "glm47": Tagged(
        opener="<tool_call>",
        call="{name}",
        parameter="<arg_key>{key}</arg_key><arg_value>",
        value_end="</arg_value>",
        call_end="</tool_call>",
        aliases=("ling3", "poolside_v1"),
        signatures=in_template("<arg_key>"),
    ),
    "mimo": Tagged(
        opener="<tool_call>",
        call="<function={name}>",
        parameter="<parameter={key}>",
        value_end="</parameter>",
        call_end="</function>",
        closer="</tool_call>",
        has_lone_calls=True,
        has_block_for_each_call=True,
        other_value_ends=("<parameter=",),
        signatures=(Signature(model="mimo", template="<tool_call><function="),),
    ),
    "qwen3_coder": _qwen_xml(
        "tool_call", "qwen3_xml", "step3p5", "step5", "granite_toolcall_parser"
    ),
    "seed_oss": replace(_qwen_xml("seed:tool_call"), frames_values=False, has_python_values=True),
    "zaya": _qwen_xml("zyphra_tool_call", "zaya_xml"),
    "functiongemma": Gemma(
        opener="<start_function_call>",
        closer="<end_function_call>",
        quote="<escape>",
        may_quote_anything=True,
        signatures=in_template("<start_function_call>"),
    ),
    "lfm2": Pythonic(
        opener="<|tool_call_start|>",
        closer="<|tool_call_end|>",
        syntax=replace(PYTHON, has_loose_quotes=True),
        signatures=in_template(r"<\|tool_(call|list)_start\|>|List of tools: \["),
    ),
    "olmo3": Pythonic(
        opener="<function_calls>",
        closer="</function_calls>",
        is_a_list=False,
        signatures=in_template(r"<functions>.*<function_calls>"),
    ),
    "apertus": JsonArray(
        opener="<|tools_prefix|>",
        closer="<|tools_suffix|>",
        has_names_as_keys=True,
        signatures=in_template(r"<\|tools_prefix\|>"),
    ),
    "cohere_command3": JsonArray(
        opener="<|START_ACTION|>",
        closer="<|END_ACTION|>",
        keys=Keys("tool_name", ("parameters",)),
        index_key="tool_call_id",
        wrapper=COHERE_WRAPPER,
        aliases=("cohere_command4",),
        signatures=in_template(r"<\|START_ACTION\|>"),
    ),
    "granite": JsonArray(
        opener="<|tool_call|>",
        other_openers=("<tool_call>",),
        signatures=(
            Signature(
                template=r"^(?=.*<\|start_of_role\|>).*(<\|tool_call\|>|<tool_call> followed by)"
            ),
        ),
    ),
    "phi4_mini_json": JsonArray(
        opener="functools", keys=_ALSO_PARAMETERS, signatures=in_template(r"functools\[")
    ),
    "nemotron_nano_v2": JsonArray(
        opener="<TOOLCALL>", closer="</TOOLCALL>", signatures=in_template("<TOOLCALL>")
    ),
    "longcat": JsonObject(
        opener="<longcat_tool_call>",
        closer="\n</longcat_tool_call>",
        signatures=in_template("<longcat_tool_call>.*arguments"),
    ),
    "internlm": JsonObject(
        opener="<|action_start|><|plugin|>",
        closer="<|action_end|>",
        other_openers=("<|action_start|> <|plugin|>",),
        keys=_EITHER_KEY,
        signatures=in_template(r"<\|action_start\|>"),
    ),
    "gigachat3": JsonObject(
        opener="<|function_call|>",
        other_openers=("<|message_sep|>\n\nfunction call<|role_sep|>\n",),
        marks_turns=True,
        signatures=in_template(r"<\|role_sep\|>.*(<\|function_call\|>|function call)"),
    ),
    "granite-20b-fc": JsonObject(
        opener="<function_call>", signatures=in_template("<function_call> ")
    ),
    "minimax_m1": JsonSequence(
        opener="<tool_calls>",
        closer="\n</tool_calls>",
        separator="\n",
        signatures=in_template("<beginning_of_sentence>.*<tool_calls>"),
    ),
    "hunyuan_a13b": JsonArray(
        opener="<tool_calls>",
        closer="</tool_calls>",
        reply_prefix="助手：",
        signatures=in_template(r"<tool_calls>\["),
    ),
    "smollm2": JsonArray(
        opener="<tool_call>", closer="</tool_call>", signatures=in_template(r"<tool_call>\[")
    ),
    "hermes": JsonObject(
        opener="<tool_call>",
        closer="\n</tool_call>",
        aliases=("qwen3_json", "granite4", "ripple", "ernie45"),
        signatures=in_template(r"<tool_call>.*arguments\\?[\"']: "),
    ),
    "pythonic": Pythonic(
        aliases=("llama4_pythonic",),
        signatures=(
            Signature(template=r"\[func_name1?\("),
            Signature(template=r"<\|header_start\|>", is_weak=True),
        ),
    ),
    "llama3_json": JsonSequence(
        opener="<|python_tag|>",
        keys=_EITHER_KEY,
        aliases=("llama4_json",),
        signatures=in_template(r"header_(id|start)\|>.*\"parameters\\?\": "),
    ),
    "xlam": BareJsonArray(
        fences=(
            ("[TOOL_CALLS]", ""),
            ("<tool_call>", "</tool_call>"),
            ("```json", "```"),
            ("```\n", "```"),
        ),
        signatures=(Signature(model="xlam"), Signature(template="in a single JSON array")),
    ),
}
