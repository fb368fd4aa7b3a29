"""For type checkers: what a program may give a `Job`, beyond what a checked job holds."""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, Generic, Literal, NotRequired, TypeAlias, TypedDict, TypeVar

from unspool_schemas.chat import ResponseFormat, StructuredOutputs, Tool

_Held = TypeVar("_Held")
_Given = TypeVar("_Given")

if TYPE_CHECKING:

    class Accepting(Generic[_Held, _Given]):
        """A field that is read as `_Held`, and may also be set to `_Given`."""

        def __get__(self, job: object, owner: object) -> _Held: ...
        def __set__(self, job: object, value: _Held | _Given) -> None: ...

else:

    class Accepting:
        def __class_getitem__(cls, types):
            return types[0]  # so msgspec sees only the held type


class _Function(TypedDict):
    name: str
    description: NotRequired[str]
    parameters: type[Any]
    strict: NotRequired[bool]


class _Tool(TypedDict):
    type: Literal["function"]
    function: _Function


class _NamedSchema(TypedDict):
    name: NotRequired[str]
    description: NotRequired[str]
    schema: type[Any]
    strict: NotRequired[bool]


class _ResponseFormat(TypedDict):
    type: Literal["json_schema"]
    json_schema: _NamedSchema


class _StructuredOutputs(TypedDict):
    json: type[Any]


GivenTools: TypeAlias = Sequence[Tool | _Tool | Callable[..., Any]]
GivenFormat: TypeAlias = ResponseFormat | _ResponseFormat | type[Any]
GivenOutputs: TypeAlias = StructuredOutputs | _StructuredOutputs
