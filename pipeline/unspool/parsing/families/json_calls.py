"""Calls written as JSON objects, alone, in a row or in an array."""

from dataclasses import dataclass
from functools import cached_property, partial

from unspool.parsing.call_objects import USUAL_KEYS, Keys, member, scan_call_array, scan_call_object
from unspool.parsing.families.base import Schemas, ToolFormat
from unspool.parsing.json_values import copy_value
from unspool.parsing.output import EventWriter
from unspool.parsing.patterns import NAME, SPACE, Shape, literal, markers_for, next_is, possible_tag
from unspool.parsing.tape import Scan, Tape

# The start of a call object that no opener announces. Any other JSON there is content.
_BARE_STARTS = [
    [SPACE, r"\{", *kind, *member("name"), '"', r'[^"]+', '"', SPACE, ",", *member(key)[:-3]]
    for kind in ([], [*member("type"), *literal('"function"'), SPACE, ","])
    for key in ("parameters", "arguments")
]
_BARE_CALL = Shape(*_BARE_STARTS)
_BARE_ARRAY = Shape(*([SPACE, r"\[", *start] for start in _BARE_STARTS))
_NAME_AS_KEY = Shape([SPACE, r"\{", SPACE, '"', NAME, '"', SPACE, ":"])


@dataclass(frozen=True, kw_only=True)
class JsonCalls(ToolFormat):
    keys: Keys = USUAL_KEYS


class JsonObject(JsonCalls):
    """One call object in each block."""

    def scan_block(self, tape: Tape, output: EventWriter, schemas: Schemas) -> Scan[bool]:
        earlier = output.index
        tape.mark()
        yield from scan_call_object(tape, output, self.keys)
        return output.index > earlier and (yield from self.scan_closer(tape))


@dataclass(frozen=True, kw_only=True)
class JsonSequence(JsonCalls):
    """Call objects in a row, with `separator` or nothing between them.

    If there is no closer, they need no opener at the start of the content.
    """

    separator: str = "; "

    def scan_start(self, tape: Tape, output: EventWriter, after_reasoning: bool) -> Scan[None]:
        if not self.closer and (yield from tape.peek(_BARE_CALL)):
            yield from self.scan_block(tape, output, {})

    def scan_block(self, tape: Tape, output: EventWriter, schemas: Schemas) -> Scan[bool]:
        earlier = output.index
        tape.mark()
        while (yield from scan_call_object(tape, output, self.keys)):
            if not ((yield from tape.match(next_is(";"))) or (yield from tape.peek(_BARE_CALL))):
                break
            tape.mark()
        return output.index > earlier and (yield from self.scan_closer(tape))


@dataclass(frozen=True, kw_only=True)
class JsonArray(JsonCalls):
    """An array of call objects in each block."""

    reply_prefix: str = ""  # the model is told to put this before a plain reply. It is dropped.
    index_key: str = ""  # the model numbers its calls under this key, which comes first
    has_names_as_keys: bool = False  # a call is `{"NAME": {...}}`

    def scan_start(self, tape: Tape, output: EventWriter, after_reasoning: bool) -> Scan[None]:
        if not self.reply_prefix:
            return
        content = output.content
        if not after_reasoning and (think := (yield from tape.match(next_is("<think>")))):
            content.write(think[0])
            content.write((yield from tape.copy_until(markers_for("</think>"), content)))
            return
        if answer := (yield from tape.match(next_is("<answer>"))):
            content.write(answer[0])
        if prefix := (yield from tape.match(next_is(self.reply_prefix))):
            content.write(prefix[0].removesuffix(self.reply_prefix))
            content.at_marker = True

    def scan_block(self, tape: Tape, output: EventWriter, schemas: Schemas) -> Scan[bool]:
        earlier = output.index
        if self.has_names_as_keys and (yield from tape.peek(_NAME_AS_KEY)):  # with no array
            yield from self._scan_call(tape, output)
        else:
            yield from scan_call_array(tape, partial(self._scan_call, tape, output))
        return output.index > earlier and (yield from self.scan_closer(tape))

    def _scan_call(self, tape: Tape, output: EventWriter) -> Scan[bool]:
        if not self.has_names_as_keys:
            return (yield from scan_call_object(tape, output, self.keys))
        if not (head := (yield from tape.match(_NAME_AS_KEY))):
            tape.rewind()
            return False
        tape.unmark()
        output.start_call(head["name"])
        is_whole = (yield from copy_value(tape, output)) and (yield from tape.match(next_is("}")))
        if is_whole:
            output.end_call()
        return bool(is_whole)


@dataclass(frozen=True, kw_only=True)
class BareJsonArray(JsonArray):
    """An array of call objects at the start of the content, or later in one of `fences`."""

    fences: tuple[tuple[str, str], ...]  # each one's opener and closer

    @cached_property
    def openers(self) -> tuple[str, ...]:
        return tuple(opener for opener, _ in self.fences)

    @property
    def reasoning_enders(self) -> tuple[str, ...]:
        return ()

    @property
    def markup(self) -> list[str]:
        return [marker for fence in self.fences for marker in fence]

    def scan_start(self, tape: Tape, output: EventWriter, after_reasoning: bool) -> Scan[None]:
        if (yield from tape.peek(_BARE_ARRAY)):
            yield from self.scan_block(tape, output, {})

    def scan_from(
        self, marker: str, tape: Tape, output: EventWriter, schemas: Schemas
    ) -> Scan[bool | None]:
        if not (yield from tape.peek(_BARE_ARRAY)):
            output.content.write(marker)
            return None
        is_closed = yield from super().scan_from(marker, tape, output, schemas)
        if is_closed and (closer := dict(self.fences)[marker]):
            yield from tape.match(possible_tag(closer))
        return is_closed
