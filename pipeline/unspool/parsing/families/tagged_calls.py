"""Calls written with XML-like tags around each key and value."""

from dataclasses import dataclass
from functools import cached_property
from json.encoder import encode_basestring

from unspool.parsing.families.base import Schemas, ToolFormat, through_name
from unspool.parsing.output import EventWriter
from unspool.parsing.patterns import NAME, Markers, Shape, label, lead, likely_tag, template
from unspool.parsing.tape import Scan, Tape
from unspool.parsing.typed_values import ANY_JSON, STRING, TypedValue, allowed_types


@dataclass(frozen=True, kw_only=True)
class Tagged(ToolFormat):
    """A family that writes each argument as raw text between tags.

    A call is `call`, then its arguments, then `call_end`. Each argument is `parameter`, the raw
    value, and `value_end`. `call` contains `{name}`. `parameter` contains `{key}`, and also
    `{string}` if the model says whether the value is a string.

    With `line_based`, one newline on each side of a value is dropped, and the model may omit
    `opener` or `value_end`.
    """

    call: str
    parameter: str
    value_end: str
    call_end: str
    line_based: bool = False

    @property
    def openers(self) -> tuple[str, ...]:
        return (self.opener, self.call_lead) if self.line_based else (self.opener,)

    @property
    def call_lead(self) -> str:
        return lead(self.call)

    def scan_block(self, tape: Tape, output: EventWriter, schemas: Schemas) -> Scan[bool]:
        shape = self._head
        while head := (yield from tape.match(shape)):
            if head.lastgroup == "closer":
                return True
            output.start_call(head["name"])
            yield from self._scan_arguments(tape, output, schemas.get(head["name"]))
            if not self.closer:
                return True
            shape = self._head_or_closer
        # The tag may be cut off or broken after the name. If the name is complete, as a closing
        # quote shows, the call is still started.
        is_cut = tape.ends_inside(self._head)
        if self.call_lead and (head := (yield from tape.match(through_name(self.call)))):
            output.start_call(head["name"])
            if is_cut:
                tape.take_rest()
        elif shape is not self._head:
            tape.drop_cut_closer(likely_tag(self.closer))
        return False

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
                tape.unread(marker)
                if marker and not (yield from tape.peek(self._inside_call)):
                    return
            elif found.lastgroup == "parameter":
                key = found["key"].strip()
                output.write(f"{before_key}{encode_basestring(key)}: ")
                if "{string}" in self.parameter:
                    types = ANY_JSON if found["string"] == "false" else STRING
                else:
                    types = allowed_types(parameters, key)
                before_key, value = ", ", TypedValue(output, types, self.line_based)
                marker = yield from tape.copy_until(self._value_ends, value)
                if not marker:
                    value.abandon()
                    return
                if marker.lstrip() != self.value_end.strip():
                    tape.unread(marker)
                is_valid &= value.close()
            else:
                if found.lastgroup != "call_end":
                    tape.position = found.start()
                break
        if is_valid:
            output.write("{}" if before_key == "{" else "}")
            output.end_call(is_checked=True)

    @cached_property
    def _head(self) -> Shape:
        if self.call_lead:
            return likely_tag(self.call)
        return Shape([NAME], before=["\n", lead(self.parameter), self.call_end.strip()])

    @cached_property
    def _head_or_closer(self) -> Shape:
        return Shape(template(self.call), [*template(self.closer), label("closer")], hint=">")

    @cached_property
    def _implied_ends(self) -> list[str]:
        """Markers that show that a call is over, although its own end is missing."""
        return [marker for marker in (self.closer.strip(), self.opener, lead(self.call)) if marker]

    @cached_property
    def _inside_call(self) -> Shape:
        return Shape(
            [*template(self.parameter), label("parameter")],
            [*template(self.call_end), label("call_end")],
            *map(template, self._implied_ends),
            hint=">",
        )

    @cached_property
    def _after_stray_text(self) -> Markers:
        return Markers(lead(self.parameter), self.call_end.strip(), *self._implied_ends)

    @cached_property
    def _value_ends(self) -> Markers:
        end = self.value_end.strip()
        if not self.line_based:
            return Markers(end)
        return Markers(end, *("\n" + lead(m) for m in (end, self.parameter, self.call_end)))
