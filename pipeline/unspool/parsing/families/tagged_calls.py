"""Calls written with XML-like tags around each key and value."""

import json
import re
from dataclasses import dataclass
from functools import cached_property
from json.encoder import encode_basestring

from unspool.parsing.call_objects import USUAL_KEYS, Keys, scan_call_object
from unspool.parsing.families.base import END_OF_NAME, Schemas, ToolFormat, through_name
from unspool.parsing.json_check import is_json
from unspool.parsing.literals import PYTHON, copy_container
from unspool.parsing.output import EventWriter
from unspool.parsing.patterns import (
    NAME,
    SPACE,
    Markers,
    Shape,
    label,
    lead,
    likely_tag,
    literal,
    markers_for,
    possible_tag,
    template,
)
from unspool.parsing.tape import Scan, Tape, TextBuffer
from unspool.parsing.typed_values import ANY_JSON, STRING, TypedValue, allowed_types

CDATA_OPENER, CDATA_CLOSER = "<![CDATA[", "]]>"
_CDATA = Shape([SPACE, *literal(CDATA_OPENER)])
_NEWLINE = Shape(["\n"])
_BRACKET = Shape([SPACE, r"[\[{]"])
_CONTAINERS = frozenset({"array", "object"})


@dataclass(frozen=True, kw_only=True)
class Tagged(ToolFormat):
    """A family that writes each argument as raw text between tags.

    A call is `call`, then its arguments, then `call_end`. Each argument is `parameter`, the raw
    value, and `value_end`. `call` contains `{name}`, and `{index}` if the model numbers its calls.
    `parameter` contains `{key}`. It also has `{string}` if the model says whether the value is a
    string, or `{type}` if it names the value's type.

    With `line_based`, one newline on each side of a value is dropped, and the model may omit
    `opener` or `value_end`.
    """

    call: str
    parameter: str
    value_end: str
    call_end: str
    line_based: bool = False
    # False if a `line_based` model seldom writes those newlines. A value then keeps its last
    # newline, unless it begins with one.
    frames_values: bool = True
    # Markup that is never data, and so ends a value whose `value_end` is missing.
    other_value_ends: tuple[str, ...] = ()
    # The model may put the whole object of arguments in one parameter that has such a key.
    envelope_keys: tuple[str, ...] = ()
    may_extend_names: bool = False  # the model may write `NAME.anything` for the tool NAME
    has_block_for_each_call: bool = False
    has_python_values: bool = False  # objects and arrays may be written as Python prints them
    has_cdata: bool = False  # a value may be wrapped in CDATA, in which `value_end` is data
    has_entities: bool = False  # a key has `&amp;` and `&quot;` for `&` and `"`
    # Set if a call may be a call object instead: the markup before that, and after it.
    json_call: tuple[str, str] | None = None
    keys: Keys = USUAL_KEYS  # of that object

    @cached_property
    def openers(self) -> tuple[str, ...]:
        is_lone = self.has_lone_calls or self.line_based
        return (*self.block_openers, self.call_lead) if is_lone else self.block_openers

    @cached_property
    def call_lead(self) -> str:
        return lead(self.call)

    @cached_property
    def call_head(self) -> Shape:
        if not self.call_lead:
            return Shape([NAME], before=["\n", lead(self.parameter), self.call_end.strip()])
        return Shape(self._head_atoms, hint=">" if self.call.endswith(">") else "")

    def scan_block(self, tape: Tape, output: EventWriter, schemas: Schemas) -> Scan[bool]:
        first = shape = self.call_head
        while True:
            if head := (yield from tape.match(shape)):
                if head.lastgroup == "closer":
                    return True
                name = _tool_meant(head["name"], schemas) if self.may_extend_names else head["name"]
                output.start_call(name)
                yield from self._scan_arguments(tape, output, schemas.get(name))
            elif not (self.json_call and (yield from self._scan_json_call(tape, output))):
                break
            if not self.closer:
                return True
            shape = self._head_or_closer
        # The tag may be cut off or broken after the name. If the name is complete, as a closing
        # quote shows, the call is still started.
        is_cut = tape.ends_inside(first)
        if self.call_lead and (head := (yield from tape.match(through_name(self.call)))):
            name = _tool_meant(head["name"], schemas) if self.may_extend_names else head["name"]
            output.start_call(name)
            if is_cut:
                tape.take_rest()
        elif shape is not first:
            tape.drop_cut_closer(likely_tag(self.closer))
        return False

    def _scan_json_call(self, tape: Tape, output: EventWriter) -> Scan[bool]:
        """Return whether a call was started."""
        assert self.json_call
        (before, after), earlier = self.json_call, output.index
        tape.mark()
        if before and not (yield from tape.match(possible_tag(before))):
            tape.rewind()
            return False
        yield from scan_call_object(tape, output, self.keys)
        if after and output.index > earlier and not (yield from tape.match(possible_tag(after))):
            tape.drop_cut_closer(possible_tag(after))
        return output.index > earlier

    def _scan_arguments(self, tape: Tape, output: EventWriter, parameters: object) -> Scan[None]:
        before_key, is_valid = "{", True
        while True:
            found = yield from tape.match(self._inside_call)
            if found is None:
                if tape.ends_inside(likely_tag(self.call_end)) and tape.stopped:
                    break
                if tape.ends_inside(self._inside_call):
                    if rest := tape.take_rest().strip():
                        output.write(before_key + encode_basestring(rest)[:-1])
                    return
                # Stray text is content. The call stays open, since more arguments may follow.
                marker = yield from tape.copy_until(self._after_stray_text, output.content)
                tape.unread()
                if marker and not (yield from tape.peek(self._inside_call)):
                    return
            elif found.lastgroup == "parameter":
                key = found["key"].strip()
                if self.has_entities:
                    key = key.replace("&quot;", '"').replace("&amp;", "&")
                may_be_envelope = key in self.envelope_keys and before_key == "{"
                if may_be_envelope and (
                    yield from self._scan_envelope(tape, output, key, parameters)
                ):
                    return
                output.write(f"{before_key}{encode_basestring(key)}: ")
                is_whole = yield from self._scan_value(tape, output, found, key, parameters)
                if is_whole is None:
                    return
                before_key, is_valid = ", ", is_valid and is_whole
            else:
                if found.lastgroup != "call_end":
                    tape.position = found.start()
                break
        if is_valid:
            output.write("{}" if before_key == "{" else "}")
            output.end_call(is_checked=not self.has_python_values)

    def _scan_envelope(
        self, tape: Tape, output: EventWriter, key: str, parameters: object
    ) -> Scan[bool]:
        """If this value is an object of the tool's own parameters and ends the call, read both."""
        declared = parameters.get("properties") if isinstance(parameters, dict) else None
        if not isinstance(declared, dict) or not declared or key in declared:
            return False
        value = TextBuffer()
        tape.mark()
        marker = yield from tape.copy_until(self._unframed_ends, value)
        is_whole = marker == self._value_end and not tape.too_far_from_mark
        text = "".join(value.pieces).strip()
        if not (
            is_whole
            and _has_only_keys(text, declared)
            and (yield from tape.match(possible_tag(self.call_end)))
        ):
            tape.rewind()
            return False
        tape.unmark()
        output.write(text)
        output.end_call()
        return True

    def _scan_value(
        self, tape: Tape, output: EventWriter, tag: re.Match[str], key: str, parameters: object
    ) -> Scan[bool | None]:
        """Read a value and its end. Return whether it is valid, or None if the output ended."""
        types = (
            _types_of(tag, key, parameters)
            if self._may_say_type
            else allowed_types(parameters, key)
        )
        is_framed = self.line_based and (
            self.frames_values or (yield from tape.peek(_NEWLINE)) is not None
        )
        ends = self._framed_ends if is_framed else self._unframed_ends
        may_be_python = self.has_python_values and "string" not in types and types & _CONTAINERS
        if may_be_python and (bracket := (yield from tape.match(_BRACKET))):
            closer = "}" if bracket[0].endswith("{") else "]"
            is_valid = yield from copy_container(tape, output, PYTHON, closer, closer == "}")
            # Whatever else the value holds is passed on, and makes the arguments invalid.
            marker = yield from tape.copy_until(ends, output)
        else:
            value = TypedValue(output, types, is_framed)
            while self.has_cdata and (yield from tape.match(_CDATA)):
                yield from tape.copy_until(markers_for(CDATA_CLOSER), value)
                yield from tape.match(self._space_before_value_end)
            if not (marker := (yield from tape.copy_until(ends, value))):
                value.abandon()
                return None
            is_valid = value.close()
        if marker.lstrip() != self._value_end:
            tape.unread()
        return is_valid if marker else None

    @cached_property
    def _may_say_type(self) -> bool:
        return "{string}" in self.parameter or "{type}" in self.parameter

    @cached_property
    def _head_atoms(self) -> list[str]:
        return template(self.call) + [END_OF_NAME] * self.call.endswith("{name}")

    @cached_property
    def _head_or_closer(self) -> Shape:
        closer = [*template(self.closer), label("closer")]
        return Shape(self._head_atoms, closer, hint=self.call_head.hint)

    @cached_property
    def _implied_ends(self) -> list[str]:
        """Markers that show that a call is over, although its own end is missing."""
        return [marker for marker in (self.closer.strip(), self.opener, self.call_lead) if marker]

    @cached_property
    def _parameter_atoms(self) -> list[str]:
        return template(self.parameter)

    @cached_property
    def _inside_call(self) -> Shape:
        return Shape(
            [*self._parameter_atoms, label("parameter")],
            [*template(self.call_end), label("call_end")],
            *map(template, self._implied_ends),
            hint=">",
        )

    @cached_property
    def _after_stray_text(self) -> Markers:
        return Markers(lead(self.parameter), self.call_end.strip(), *self._implied_ends)

    @cached_property
    def _value_end(self) -> str:
        return self.value_end.strip()

    @cached_property
    def _space_before_value_end(self) -> Shape:
        return Shape([SPACE], before=[self._value_end])

    @cached_property
    def _unframed_ends(self) -> Markers:
        return Markers(self._value_end, *self._line_starts, *self.other_value_ends)

    @cached_property
    def _framed_ends(self) -> Markers:
        return Markers(self._value_end, "\n" + self._value_end, *self._line_starts)

    @property
    def _line_starts(self) -> list[str]:
        """Markers that end a value whose `value_end` is missing."""
        return ["\n" + lead(m) for m in (self.parameter, self.call_end)] if self.line_based else []


def _tool_meant(name: str, schemas: Schemas) -> str:
    """The tool before the first dot, unless other tools are named under it and may be meant."""
    tool, _, rest = name.partition(".")
    if name in schemas or tool not in schemas:
        return name
    has_siblings = any(str(other).startswith(tool + ".") for other in schemas)
    return name if has_siblings and rest != tool else tool


def _has_only_keys(text: str, keys: dict[str, object]) -> bool:
    try:
        return text.startswith("{") and is_json(text) and json.loads(text).keys() <= keys.keys()
    except (ValueError, RecursionError):  # Python limits digits and depth, and JSON does not
        return False


def _types_of(tag: re.Match[str], key: str, parameters: object) -> frozenset[str]:
    """The types that a value may have, in a format whose tags can say so."""
    groups = tag.groupdict()
    said = (groups.get("string") or groups.get("type") or "").lower()
    if said in ("true", "string", "str"):
        return STRING
    if said not in ("", "any") and "string" not in said:
        return ANY_JSON
    return allowed_types(parameters, key, ANY_JSON if "string" in groups else STRING)
