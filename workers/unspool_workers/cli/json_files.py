"""The JSON files that commands are given: requests, tools and schemas."""

from typing import IO, Any

import click

from unspool_schemas import InvalidJob
from unspool_schemas.json_text import read_json
from unspool_schemas.limits import MAX_JOB_BYTES
from unspool_schemas.openai_parts import PARAMETERS_SPELLINGS

_MAX_FILE_BYTES = 4 * MAX_JOB_BYTES  # indentation and UTF-16 make a file larger than its job


def _read_file(file: IO[bytes]) -> Any:
    name = getattr(file, "name", "standard input")
    data = file.read(_MAX_FILE_BYTES + 1)
    if len(data) > _MAX_FILE_BYTES:
        raise click.ClickException(f"{name} is over the limit of {_MAX_FILE_BYTES:,} bytes.")
    try:
        return read_json(data)
    except UnicodeDecodeError:
        raise click.ClickException(f"{name} is not Unicode text. Save it as UTF-8.") from None
    except InvalidJob:
        raise
    except ValueError as error:
        raise click.ClickException(f"{name} must hold one JSON value. {error}.") from None


def read_object(file: IO[bytes]) -> dict[str, Any]:
    value = _read_file(file)
    if not isinstance(value, dict):
        raise click.ClickException(f"{getattr(file, 'name', 'The input')} must hold a JSON object.")
    return value


def read_tools(file: IO[bytes]) -> Any:
    """Read tools from a file.

    It may hold a list of tools, one tool, a chat request, or an MCP server's `tools/list` reply.
    """
    tools = _read_file(file)
    if isinstance(tools, dict) and isinstance(tools.get("result"), dict):
        tools = tools["result"]
    return tools.get("tools", [tools]) if isinstance(tools, dict) else tools


def read_schema(file: IO[bytes]) -> Any:
    """A JSON schema: bare, in one of OpenAI's wrappers, or as the parameters of a tool."""
    schema: Any = read_object(file)
    for wrapper in ("response_format", "json_schema", "schema", "function", *PARAMETERS_SPELLINGS):
        if isinstance(schema.get(wrapper), dict) and "properties" not in schema:
            schema = schema[wrapper]
    return schema
