"""Calls as each model writes them. Written apart from the format table, so that it checks it."""

import json
from functools import partial

from unspool.parsing import Parser

ANY_TOOL = [{"type": "function", "function": {"name": "f"}}]

KINDS = {
    bool: "boolean",
    int: "integer",
    float: "number",
    str: "string",
    list: "array",
    dict: "object",
    type(None): "null",
}


def make(reasoning=None, calls=None, tools=ANY_TOOL, switches=None, **options):
    return Parser(reasoning, calls, tools, switches, call_id_seed="seed", **options)


def tool(name, properties, **more):
    return {
        "type": "function",
        "function": {"name": name, "parameters": {"properties": properties, **more}},
    }


def _json(value):
    return json.dumps(value, ensure_ascii=False)


def _object(name, arguments, key="arguments"):
    return _json({"name": name, key: arguments})


def _array(calls):
    return f"[{', '.join(_object(*call) for call in calls)}]"


def _gemma(value, quote='<|"|>'):
    write = partial(_gemma, quote=quote)
    if isinstance(value, str):
        return quote + value + quote
    if isinstance(value, list):
        return f"[{','.join(map(write, value))}]"
    if isinstance(value, dict):
        keys = (key if key.isalnum() else write(key) for key in value)
        return "{" + ",".join(map("{}:{}".format, keys, map(write, value.values()))) + "}"
    return _json(value)


def _tags(pattern, arguments):
    return "".join(
        pattern.format(key=key, value=value, string="true", type="string")
        if isinstance(value, str)
        else pattern.format(key=key, value=_json(value), string="false", type=KINDS[type(value)])
        for key, value in arguments.items()
    )


def schema_of(value):
    if isinstance(value, dict):
        return {"type": "object", "properties": {k: schema_of(v) for k, v in value.items()}}
    if isinstance(value, list):
        return {"type": "array", "prefixItems": list(map(schema_of, value))}
    return {"type": KINDS[type(value)]}


def _elements(value):
    if not isinstance(value, dict | list):
        return value if isinstance(value, str) else _json(value)
    pairs = value.items() if isinstance(value, dict) else (("item", item) for item in value)
    return "".join(f"{_M3}<{key}>{_elements(item)}{_M3}</{key}>" for key, item in pairs)


def _minicpm(value):
    if not isinstance(value, str):
        return repr(value)
    return f"<![CDATA[{value}]]>" if set(value) & set("<&\n") else value


def _dsml(block, tag):
    invoke = _tagged(
        f'<{tag}invoke name="{{}}">\n',
        f'<{tag}parameter name="{{key}}" string="{{string}}">{{value}}</{tag}parameter>\n',
        f"</{tag}invoke>\n",
    )
    return _each(invoke, f"<{tag}{block}>\n", f"</{tag}{block}>")


def _invokes(block, prefix=""):
    invoke = _tagged(
        f'<{prefix}invoke name="{{}}">\n',
        f'<{prefix}parameter name="{{key}}">{{value}}</{prefix}parameter>\n',
        f"</{prefix}invoke>\n",
    )
    return _each(invoke, f"<{block}>\n", f"</{block}>")


def _functions(block, gap="\n", frame="\n"):
    parameter = f"<parameter={{key}}>{frame}{{value}}{frame}</parameter>{gap}"
    return _each(
        _tagged(f"<{block}>{gap}<function={{}}>{gap}", parameter, f"</function>{gap}</{block}>")
    )


def _plamo(kind, body):
    return f"<|plamo:begin_tool_{kind}:plamo|>{body}<|plamo:end_tool_{kind}:plamo|>"


def _each(write_one, opener="", closer="", between=""):
    return lambda calls: opener + between.join(write_one(*call) for call in calls) + closer


def _tagged(head, parameter, end):
    return lambda name, arguments: head.format(name) + _tags(parameter, arguments) + end


def _python(name, arguments):
    return f"{name}({', '.join(f'{key}={value!r}' for key, value in arguments.items())})"


_DEEPSEEK = "<｜tool▁calls▁begin｜>", "<｜tool▁calls▁end｜>"
_BEGIN, _SEP, _END = "<｜tool▁call▁begin｜>", "<｜tool▁sep｜>", "<｜tool▁call▁end｜>"
_M3 = "]<]minimax[>["
_MUSE = _each(
    lambda n, a: f" to={n}<|message|>" + _invokes("atem:function_calls", "atem:")([(n, a)]),
    between="<|eom|><|start|>assistant",
)

WRITERS = {
    "apertus": _each(lambda n, a: _json({n: a}), "<|tools_prefix|>[", "]<|tools_suffix|>", ", "),
    "cohere_command3": _each(
        lambda n, a: "\n    " + _json({"tool_call_id": "0", "tool_name": n, "parameters": a}),
        "<|START_ACTION|>[",
        "\n]<|END_ACTION|>",
        ",",
    ),
    "deepseek_v4": _dsml("tool_calls", "｜DSML｜"),
    "deepseek_v41": _dsml("calls", "｜DSML｜ "),
    "dots": _invokes("dots_function_call"),
    "functionary": _each(lambda n, a: f"<function={n}>{_json(a)}</function>"),
    "functiongemma": _each(
        lambda n, a: f"<start_function_call>call:{n}{_gemma(a, '<escape>')}<end_function_call>"
    ),
    "gigachat3": _each(lambda n, a: f"<|function_call|>{_object(n, a)}"),
    "granite": lambda calls: f"<|tool_call|>{_array(calls)}",
    "granite-20b-fc": _each(lambda n, a: f"<function_call> {_object(n, a)}"),
    "hy_v3": _each(
        _tagged(
            "<tool_call:open>{}<tool_sep:open>\n",
            "<arg_key:open>{key}</arg_key:open>\n<arg_value:open>{value}</arg_value:open>\n",
            "</tool_call:open>\n",
        ),
        "<tool_calls:open>\n",
        "</tool_calls:open>",
    ),
    "hy_v4": _each(
        _tagged(
            "<tool_call>{}",
            "<arg_key>{key}</arg_key><arg_value>{value}</arg_value>",
            "</tool_call>",
        ),
        "<tool_calls>",
        "</tool_calls>",
    ),
    "inkling": _each(
        lambda n, a: f"{n}<|content_invoke_tool_json|>{_object(n, a, 'args')}<|end_message|>",
        between="<|message_model|>",
    ),
    "internlm": _each(
        lambda n, a: f"<|action_start|><|plugin|>\n{_object(n, a, 'parameters')}<|action_end|>"
    ),
    "k2_horizon": _each(
        _tagged(
            "<ifm|tool_call>{}\n",
            "<ifm|arg_key>{key}</ifm|arg_key>\n<ifm|arg_value>{value}</ifm|arg_value>\n",
            "</ifm|tool_call>\n",
        ),
        "<ifm|tool_calls>\n",
        "</ifm|tool_calls>",
    ),
    "kimi_k3": _each(
        _tagged(
            '<|open|>call tool="{}" index="1"<|sep|>',
            '<|open|>argument key="{key}" type="{type}"<|sep|>{value}<|close|>argument<|sep|>',
            "<|close|>call<|sep|>",
        ),
        "<|open|>tools<|sep|>",
        "<|close|>tools<|sep|>",
    ),
    "lfm2": _each(_python, "<|tool_call_start|>[", "]<|tool_call_end|>", ", "),
    "longcat": _each(lambda n, a: f"<longcat_tool_call>\n{_object(n, a)}\n</longcat_tool_call>"),
    "mimo": _functions("tool_call", gap="", frame=""),
    "minicpm5": _each(
        lambda n, a: (
            f'<function name="{n}">'
            + "".join(f'<param name="{key}">{_minicpm(value)}</param>' for key, value in a.items())
            + "</function>"
        ),
        between="\n",
    ),
    "minimax_m1": _each(lambda n, a: _object(n, a) + "\n", "<tool_calls>\n", "</tool_calls>"),
    "minimax_m3": _each(
        lambda n, a: f'{_M3}<invoke name="{n}">{_elements(a)}{_M3}</invoke>\n',
        f"{_M3}<tool_call>\n",
        f"{_M3}</tool_call>",
    ),
    "muse": _MUSE,
    "muse_glimmer": _MUSE,
    "nemotron_nano_v2": lambda calls: f"<TOOLCALL>{_array(calls)}</TOOLCALL>",
    "olmo3": _each(_python, "<function_calls>", "</function_calls>", "\n"),
    "phi4_mini_json": lambda calls: f"functools{_array(calls)}",
    "plamo3": lambda calls: _plamo(
        "requests",
        "".join(
            _plamo(
                "request",
                _plamo("name", n)
                + _plamo("arguments", f"<|plamo:constrain|>json<|plamo:msg|>{_json(a)}"),
            )
            for n, a in calls
        ),
    ),
    "seed_oss": _functions("seed:tool_call", frame=""),
    "solar_open": _each(
        lambda n, a: (
            f"<|tool_call:begin|>a1<|tool_call:name|>{n}<|tool_call:args|>{_json(a)}<|tool_call:end|>"
        ),
        "<|tool_calls|>",
    ),
    "step3": _each(
        _tagged(
            '<｜tool_call_begin｜>function<｜tool_sep｜><steptml:invoke name="{}">\n',
            '<steptml:parameter name="{key}">{value}</steptml:parameter>\n',
            "</steptml:invoke><｜tool_call_end｜>\n",
        ),
        "<｜tool_calls_begin｜>\n",
        "<｜tool_calls_end｜>",
    ),
    "xlam": _array,
    "zaya": _functions("zyphra_tool_call"),
    "deepseek_v3": _each(
        lambda n, a: f"{_BEGIN}function{_SEP}{n}\n```json\n{_json(a)}\n```{_END}", *_DEEPSEEK, "\n"
    ),
    "deepseek_v31": _each(lambda n, a: f"{_BEGIN}{n}{_SEP}{_json(a)}{_END}", *_DEEPSEEK),
    "deepseek_v32": _dsml("function_calls", "｜DSML｜"),
    "gemma4": _each(lambda n, a: f"<|tool_call>call:{n}{_gemma(a)}<tool_call|>"),
    "glm45": _each(
        _tagged(
            "<tool_call>{}\n",
            "<arg_key>{key}</arg_key>\n<arg_value>{value}</arg_value>\n",
            "</tool_call>",
        )
    ),
    "glm47": _each(
        _tagged(
            "<tool_call>{}",
            "<arg_key>{key}</arg_key><arg_value>{value}</arg_value>",
            "</tool_call>",
        )
    ),
    "hermes": _each(lambda n, a: f"<tool_call>\n{_object(n, a)}\n</tool_call>"),
    "hunyuan_a13b": lambda calls: f"<tool_calls>{_array(calls)}</tool_calls>",
    "kimi_k2": _each(
        lambda n, a: (
            f"<|tool_call_begin|>functions.{n}:0"
            f"<|tool_call_argument_begin|>{_json(a)}<|tool_call_end|>"
        ),
        "<|tool_calls_section_begin|>",
        "<|tool_calls_section_end|>",
    ),
    "llama3_json": _each(lambda n, a: _object(n, a, "parameters"), "<|python_tag|>", "", "; "),
    "minimax_m2": _invokes("minimax:tool_call"),
    "mistral": _each(lambda n, a: f"[TOOL_CALLS]{n}[ARGS]{_json(a)}"),
    "openai": _each(
        lambda n, a: f"<|channel|>commentary to=functions.{n} json<|message|>{_json(a)}<|call|>",
        between="<|start|>assistant",
    ),
    "pythonic": _each(_python, "[", "]", ", "),
    "qwen3_coder": _functions("tool_call"),
    "smollm2": lambda calls: f"<tool_call>{_array(calls)}</tool_call>",
}
