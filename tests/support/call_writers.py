"""Calls as each model writes them. Written apart from the format table, so that it checks it."""

import json

from unspool.parsing import Parser

ANY_TOOL = [{"type": "function", "function": {"name": "f"}}]
TAGGED = ("deepseek_v32", "glm45", "glm47", "minimax_m2", "qwen3_coder")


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


def _gemma(value):
    if isinstance(value, str):
        return f'<|"|>{value}<|"|>'
    if isinstance(value, list):
        return f"[{','.join(map(_gemma, value))}]"
    if isinstance(value, dict):
        keys = (key if key.isalnum() else _gemma(key) for key in value)
        return "{" + ",".join(map("{}:{}".format, keys, map(_gemma, value.values()))) + "}"
    return _json(value)


def _tags(pattern, arguments):
    return "".join(
        pattern.format(key=key, value=value, string="true")
        if isinstance(value, str)
        else pattern.format(key=key, value=_json(value), string="false")
        for key, value in arguments.items()
    )


def _each(write_one, opener="", closer="", between=""):
    return lambda calls: opener + between.join(write_one(*call) for call in calls) + closer


def _tagged(head, parameter, end):
    return lambda name, arguments: head.format(name) + _tags(parameter, arguments) + end


def _python(name, arguments):
    return f"{name}({', '.join(f'{key}={value!r}' for key, value in arguments.items())})"


_DEEPSEEK = "<｜tool▁calls▁begin｜>", "<｜tool▁calls▁end｜>"
_BEGIN, _SEP, _END = "<｜tool▁call▁begin｜>", "<｜tool▁sep｜>", "<｜tool▁call▁end｜>"

WRITERS = {
    "deepseek_v3": _each(
        lambda n, a: f"{_BEGIN}function{_SEP}{n}\n```json\n{_json(a)}\n```{_END}", *_DEEPSEEK, "\n"
    ),
    "deepseek_v31": _each(lambda n, a: f"{_BEGIN}{n}{_SEP}{_json(a)}{_END}", *_DEEPSEEK),
    "deepseek_v32": _each(
        _tagged(
            '<｜DSML｜invoke name="{}">\n',
            '<｜DSML｜parameter name="{key}" string="{string}">{value}</｜DSML｜parameter>\n',
            "</｜DSML｜invoke>\n",
        ),
        "<｜DSML｜function_calls>\n",
        "</｜DSML｜function_calls>",
    ),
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
    "minimax_m2": _each(
        _tagged(
            '<invoke name="{}">\n', '<parameter name="{key}">{value}</parameter>\n', "</invoke>\n"
        ),
        "<minimax:tool_call>\n",
        "</minimax:tool_call>",
    ),
    "mistral": _each(lambda n, a: f"[TOOL_CALLS]{n}[ARGS]{_json(a)}"),
    "openai": _each(
        lambda n, a: f"<|channel|>commentary to=functions.{n} json<|message|>{_json(a)}<|call|>",
        between="<|start|>assistant",
    ),
    "pythonic": _each(_python, "[", "]", ", "),
    "qwen3_coder": _each(
        _tagged(
            "<tool_call>\n<function={}>\n",
            "<parameter={key}>\n{value}\n</parameter>\n",
            "</function>\n</tool_call>",
        )
    ),
    "smollm2": lambda calls: f"<tool_call>{_array(calls)}</tool_call>",
}
