"""The parts of a job that keep OpenAI's shapes. They are plain dicts to users."""

from typing import Annotated, Any, Literal, NotRequired, TypedDict

from msgspec import Meta

from unspool_schemas.limits import MAX_NAME_LENGTH

ToolName = Annotated[str, Meta(max_length=MAX_NAME_LENGTH)]


class TextPart(TypedDict):
    type: Literal["text"]
    text: str


class CalledFunction(TypedDict):
    name: str
    arguments: NotRequired[str | dict[str, Any]]


class PastToolCall(TypedDict):
    id: NotRequired[str]
    type: NotRequired[Literal["function"]]
    function: CalledFunction


class Message(TypedDict):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: NotRequired[str | list[TextPart] | None]
    name: NotRequired[str]
    reasoning: NotRequired[str | None]
    reasoning_content: NotRequired[str | None]
    tool_calls: NotRequired[list[PastToolCall]]
    tool_call_id: NotRequired[str]


class Function(TypedDict):
    name: ToolName
    description: NotRequired[str]
    parameters: NotRequired[dict[str, Any]]
    strict: NotRequired[bool]


class Tool(TypedDict):
    type: Literal["function"]
    function: Function


class ChosenFunction(TypedDict):
    name: str


class NamedToolChoice(TypedDict):
    type: Literal["function"]
    function: ChosenFunction


class NamedSchema(TypedDict):
    name: NotRequired[str]
    description: NotRequired[str]
    schema: dict[str, Any]
    strict: NotRequired[bool]


class ResponseFormat(TypedDict):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: NotRequired[NamedSchema]


class StructuredOutputs(TypedDict, total=False):
    json: dict[str, Any]
    regex: str
    choice: Annotated[list[str], Meta(min_length=1)]


def text_of(message: Message) -> str:
    """A message's content as one string."""
    content = message.get("content") or ""
    return content if isinstance(content, str) else "\n".join(part["text"] for part in content)
