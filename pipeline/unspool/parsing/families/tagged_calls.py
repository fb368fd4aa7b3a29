"""Calls whose every key and value stands in tags of its own."""

import re
from dataclasses import dataclass
from functools import cached_property
from json.encoder import encode_basestring

from unspool.parsing.families.base import Schemas, ToolFormat, through_name
from unspool.parsing.output import Output
from unspool.parsing.patterns import NAME, Markers, Shape, label, literal, tag, template
from unspool.parsing.tape import Scan, Tape
from unspool.parsing.typed_values import ANY_JSON, STRING, TypedValue, allowed_types


def _lead(markup: str) -> str:
    """The fixed start of a template, by which it is found in running text."""
    return re.split(r"[ {]", markup.strip())[0]


@dataclass(frozen=True, kw_only=True)
class Tagged(ToolFormat):
    """`call`, then `parameter`, a raw value and `value_end` for each argument, then `call_end`.

    `call` holds `{name}`. `parameter` holds `{key}`, and `{string}` if the model says whether the
    value is a string. With `line_based`, a newline on either side of a value is framing, and the
    model is forgiven a missing `opener` or `value_end`.
    """

    call: str
    parameter: str
    value_end: str
    call_end: str
    line_based: bool = False

    @property
    def openers(self) -> tuple[str, ...]:
        return (self.opener, _lead(self.call)) if self.line_based else (self.opener,)

    def scan_block(self, tape: Tape, output: Output, schemas: Schemas, opener: str) -> Scan[bool]:
        earlier = output.index
        if opener != self.opener:
            tape.unread(opener)
            if not (yield from tape.peek(self._name_only)):
                tape.position += len(opener)
                return False
        while head := (yield from tape.match(self._head)):
            output.start_call(head["name"])
            if not _lead(self.call):
                tape.position = head.end("name")
            yield from self._scan_arguments(tape, output, schemas.get(head["name"]))
            if not self.closer:
                return True
        if _lead(self.call):
            is_cut = tape.ends_inside(self._head)
            if head := (yield from tape.match(self._name_only)):
                output.start_call(head["name"])
                if is_cut:
                    tape.take_rest()
        return output.index > earlier and (yield from self.scan_closer(tape))

    def _scan_arguments(self, tape: Tape, output: Output, parameters: object) -> Scan[None]:
        before_key, is_valid = "{", True
        while True:
            found = yield from tape.match(self._inside_call)
            if found is None:
                if tape.ends_inside(tag(self.call_end)) and tape.stopped:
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
            output.end_call()

    @cached_property
    def _head(self) -> Shape:
        if _lead(self.call):
            return tag(self.call)
        # A bare name is known by what follows it. Only the first choice can match: the others
        # keep the shape open while one of those tags is still arriving.
        ends = ["\n", _lead(self.parameter), self.call_end.strip()]
        return Shape(
            [NAME, f"(?:{'|'.join(map(re.escape, ends))})"],
            *([r"[\w.-]+", *literal(end)] for end in ends),
        )

    @cached_property
    def _name_only(self) -> Shape:
        return through_name(self.call)

    @cached_property
    def _overdue(self) -> list[str]:
        """Markers that show that a call is over, although its own end is missing."""
        return [marker for marker in (self.closer.strip(), self.opener, _lead(self.call)) if marker]

    @cached_property
    def _inside_call(self) -> Shape:
        return Shape(
            [*template(self.parameter), label("parameter")],
            [*template(self.call_end), label("call_end")],
            *map(template, self._overdue),
            hint=">",
        )

    @cached_property
    def _after_stray_text(self) -> Markers:
        return Markers(_lead(self.parameter), self.call_end.strip(), *self._overdue)

    @cached_property
    def _value_ends(self) -> Markers:
        end = self.value_end.strip()
        if not self.line_based:
            return Markers(end)
        return Markers(end, *("\n" + _lead(m) for m in (end, self.parameter, self.call_end)))
