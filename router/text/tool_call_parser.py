"""Splits a choice's text, as it streams, into reasoning, content and tool calls."""

import json
from hashlib import blake2b

from kvbaton.common.reasoning_tags import THINK_END, THINK_START
from kvbaton.protos.v1.router_pb2 import AnswerFormat, Event
from kvbaton.router.text.text_reader import Parse, TextReader
from kvbaton.router.text.tool_formats import TOOL_CALL_FORMATS
from kvbaton.router.text.tool_formats.base import ParameterTypes, ToolCallFormat


class ToolCallParser:
    def __init__(self, format: AnswerFormat, call_id_seed: str, is_opened: bool = True) -> None:
        """Tool call ids are derived from `call_id_seed`, so they are the same after a Resume.

        `is_opened` says that the prompt ends with <think>.
        """
        self.num_calls = 0  # including one that is still being parsed
        self.in_call = False  # the last call's arguments have not ended
        self.in_reasoning = format.thinking_begun
        self.complete = False  # the output ends here: its one call has ended, or it has begun a forbidden one
        self._format, self._call_id_seed = format, call_id_seed
        self._reader, self._event, self._is_cut = TextReader(), Event(), False
        self._parser = self._parse(is_opened)

    def push(self, text: str, last: bool, event: Event, is_cut: bool = False) -> None:
        """`is_cut` says that a limit has ended the text. The start of a call is then not taken for text."""
        self._reader.push(text, last)
        self._event, self._is_cut = event, is_cut
        if not self.complete:
            next(self._parser, None)

    def _parse(self, is_opened: bool) -> Parse[None]:
        format, reader = self._format, self._reader
        call_format = TOOL_CALL_FORMATS.get(format.dialect)
        has_tag = format.thinking and (yield from reader.accept(THINK_START))
        if has_tag or format.thinking_begun:
            # Reasoning that no <think> has opened is only assumed, and the model may never write </think>.
            call_opening = call_format.opening if call_format and not (has_tag or is_opened) else ""
            self.in_reasoning = True
            yield from reader.span()
            yield from reader.until(THINK_END, self._emit_reasoning, or_before=call_opening)
            self.in_reasoning = False
            yield from reader.span()
        if call_format:
            # Text may come before and between the calls, unless the format has no opening marker.
            while (yield from reader.until(call_format.opening, self._emit_content)):
                self.complete = format.calls_forbidden and bool(call_format.opening)
                found = yield from self._parse_calls(call_format)
                if self.complete:
                    return
                if self._is_cut and reader.ran_out and (found or call_format.opening):
                    reader.skip_rest()
                elif not found:
                    self._emit_content(call_format.opening)
                if not call_format.opening:
                    break
        yield from reader.rest(self._emit_content)

    def _parse_calls(self, call_format: ToolCallFormat) -> Parse[bool]:
        """Reads the calls that follow an opening marker. If there are none, it reads nothing."""
        reader, found = self._reader, False
        while not self.complete:
            start = reader.position
            if not (yield from call_format.parse_call(reader, self, first=not found)):
                reader.position = start
                break
            found, self.complete = True, self._format.one_call and not (self.in_call and reader.ran_out)
        if found and not self.complete:
            yield from call_format.parse_closing(reader)
            yield from reader.span()
        return found

    def start_call(self, name: str) -> bool:
        format = self._format
        if name not in format.tools[:]:
            return False
        if format.calls_forbidden:
            self.complete = True
            return False
        digest = blake2b(f"{self._call_id_seed} {self.num_calls}".encode(), digest_size=12).hexdigest()
        id = TOOL_CALL_FORMATS[format.dialect].call_id(digest)
        self._event.tool_calls.add(index=self.num_calls, id=id, name=name)
        self.num_calls, self.in_call = self.num_calls + 1, True
        return True

    def add_arguments(self, text: str) -> None:
        self._reader.forget()
        if text:
            calls = self._event.tool_calls
            (calls[-1] if calls else calls.add(index=self.num_calls - 1)).arguments += text

    def end_call(self) -> None:
        self.in_call = False

    def parameter_types(self, name: str) -> ParameterTypes:
        types: ParameterTypes = json.loads(self._format.parameter_types[self._format.tools[:].index(name)])
        return types

    def _emit_content(self, text: str) -> None:
        self._reader.forget()
        self._event.text += text

    def _emit_reasoning(self, text: str) -> None:
        self._reader.forget()
        self._event.reasoning += text
