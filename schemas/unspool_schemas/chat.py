"""The parts of a job that keep OpenAI's shapes. They are plain dicts to users."""

from typing import Annotated, Any, Literal, NotRequired, TypedDict

from msgspec import Meta

from unspool_schemas.describing import about
from unspool_schemas.limits import MAX_NAME_LENGTH

ToolName = Annotated[str, Meta(max_length=MAX_NAME_LENGTH)]


class ImageUrl(TypedDict):
    """An image's file."""

    url: Annotated[str, about("A `data:` URL, in base64, of a PNG, JPEG, WebP or GIF.")]
    detail: NotRequired[Annotated[str, about("Has no effect: the generator chooses the size.")]]


class Part(TypedDict):
    """One piece of a message's content. It has the one other key that its `type` names."""

    type: Annotated[Literal["text", "image_url"], about("Images go in user and tool messages.")]
    text: NotRequired[Annotated[str, about("The text. Adjacent texts are joined with newlines.")]]
    image_url: NotRequired[Annotated[ImageUrl, about("The image.")]]


class CalledFunction(TypedDict):
    """The tool and the arguments of an earlier call."""

    name: Annotated[str, about("The tool's name.")]
    arguments: NotRequired[Annotated[str | dict[str, Any], about("An object, or its JSON text.")]]


class PastToolCall(TypedDict):
    """A call in an assistant turn of the history."""

    id: NotRequired[Annotated[str, about("What the answering message gives as `tool_call_id`.")]]
    type: NotRequired[Annotated[Literal["function"], about("Only functions are supported.")]]
    function: Annotated[CalledFunction, about("What was called.")]


class Message(TypedDict):
    """One turn of the conversation."""

    role: Annotated[
        Literal["system", "developer", "user", "assistant", "tool"],
        about("Who speaks. Roles may come in any order."),
    ]
    content: NotRequired[
        Annotated[
            str | list[Part] | None, about("What is said. Only an assistant message may lack it.")
        ]
    ]
    name: NotRequired[Annotated[str, about("The speaker's name, for the chat template.")]]
    reasoning: NotRequired[Annotated[str | None, about("An assistant turn's reasoning.")]]
    reasoning_content: NotRequired[
        Annotated[str | None, about("Another name for `reasoning`, which wins.")]
    ]
    tool_calls: NotRequired[Annotated[list[PastToolCall], about("An assistant turn's calls.")]]
    tool_call_id: NotRequired[Annotated[str, about("The call that a `tool` message answers.")]]


class Function(TypedDict):
    """What the model is told about a tool."""

    name: Annotated[ToolName, about("Letters, digits or `_.-`, distinct within the job.")]
    description: NotRequired[Annotated[str, about("What the tool does, for the model.")]]
    parameters: NotRequired[Annotated[dict[str, Any], about("The JSON Schema of the arguments.")]]
    strict: NotRequired[Annotated[bool, about("Whether every call is held to `parameters`.")]]


class Tool(TypedDict):
    """A tool that the model may call."""

    type: Annotated[Literal["function"], about("Only functions are supported.")]
    function: Annotated[Function, about("The tool's name and arguments.")]


class ChosenFunction(TypedDict):
    """The tool that must be called."""

    name: Annotated[str, about("The name of one of the job's tools.")]


class NamedToolChoice(TypedDict):
    """Forces one call, to one tool."""

    type: Annotated[Literal["function"], about("Only functions are supported.")]
    function: Annotated[ChosenFunction, about("The tool to call.")]


class NamedSchema(TypedDict):
    """An answer's schema, in OpenAI's wrapper."""

    name: NotRequired[Annotated[str, about("Has no effect.")]]
    description: NotRequired[Annotated[str, about("Has no effect: the model does not see it.")]]
    schema: Annotated[dict[str, Any], about("The JSON Schema that the answer must fit.")]
    strict: NotRequired[Annotated[bool, about("Has no effect: the schema is always enforced.")]]


class ResponseFormat(TypedDict):
    """The form of the answer, as OpenAI spells it."""

    type: Annotated[
        Literal["text", "json_object", "json_schema"],
        about("Any text, any JSON object, or JSON that fits a schema."),
    ]
    json_schema: NotRequired[
        Annotated[NamedSchema, about("Given if and only if `type` is `json_schema`.")]
    ]


class StructuredOutputs(TypedDict, total=False):
    """The form of the answer, as vLLM spells it. Give exactly one key."""

    json: Annotated[dict[str, Any], about("A JSON Schema that the answer must fit.")]
    regex: Annotated[str, about("A pattern that the whole answer must match.")]
    choice: Annotated[list[str], Meta(min_length=1), about("The answer is one of these.")]


def text_of(message: Message) -> str:
    """A message's content as one string, without its images."""
    content = message.get("content") or ""
    if isinstance(content, str):
        return content
    return "\n".join(part["text"] for part in content if "text" in part)


def images_of(message: Message) -> list[ImageUrl]:
    content = message.get("content")
    parts = content if isinstance(content, list) else ()
    return [part["image_url"] for part in parts if "image_url" in part]
