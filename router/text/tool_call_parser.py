"""Splits a choice's text, as it streams, into reasoning, content and tool calls."""

import json
from collections.abc import Sequence
from functools import partial
from hashlib import blake2b

from kvbaton.common.reasoning_tags import HARMONY, REASONING_TAGS
from kvbaton.protos.v1.router_pb2 import AnswerFormat, Event
from kvbaton.router.text.detokenizer import partial_match_start
from kvbaton.router.text.text_reader import WHITESPACE, Parse, TextReader
from kvbaton.router.text.tool_formats import TOOL_CALL_FORMATS, harmony
from kvbaton.router.text.tool_formats.base import ParameterTypes, ToolCallFormat


class ToolCallParser:
    def __init__(self, format: AnswerFormat, call_id_seed: str, is_opened: bool = True) -> None:
        """Tool call ids are derived from `call_id_seed`, so they are the same after a Resume.

        `is_opened` says that the prompt ends with the start tag of reasoning.
        """
        self.num_calls = 0  # including one that is still being parsed
        self.in_call = False  # the last call's arguments have not ended
        self.in_reasoning = format.thinking_begun
        # The output ends here: its one call or its turn has ended, or it has begun a forbidden call.
        self.complete = False
        self._format, self._call_id_seed = format, call_id_seed
        self._reader, self._event, self._is_cut = TextReader(), Event(), False
        self._joiners: dict[str, str] = {}  # for each field that has had text, what goes before its next
        self._tags = REASONING_TAGS[format.reasoning_format]
        # Harmony's markers also frame an answer that has no tools.
        is_harmony = format.reasoning_format == HARMONY
        call_format = TOOL_CALL_FORMATS.get(harmony.Harmony.name if is_harmony else format.dialect)
        self.markers = {*self._tags.markers, *(call_format.markers if call_format else ())}  # to be pushed
        self._parser = self._parse_harmony() if is_harmony else self._parse(is_opened)

    def push(self, text: str, last: bool, event: Event, is_cut: bool = False) -> None:
        """`is_cut` says that a limit has ended the text. The start of a call is then not taken for text."""
        self._reader.push(text, last)
        self._event, self._is_cut = event, is_cut
        if not self.complete:
            next(self._parser, None)

    @property
    def _has_run_into_limit(self) -> bool:
        return self._is_cut and self._reader.ran_out

    def _parse(self, is_opened: bool) -> Parse[None]:
        format, reader = self._format, self._reader
        call_format = TOOL_CALL_FORMATS.get(format.dialect)
        has_tag = format.thinking and (yield from reader.accept(*self._tags.start_parts))
        if has_tag or format.thinking_begun:
            # Reasoning that no tag has opened is only assumed, and the model may never write its end tag.
            is_assumed, other_ends = not (has_tag or is_opened), []
            if call_format and call_format.opening and (is_assumed or call_format.ends_reasoning):
                other_ends.append(call_format.opening)
            yield from self._parse_reasoning(other_ends)
            yield from reader.span()
        elif format.thinking:
            if self._has_run_into_limit and (yield from reader.accept(self._tags.start_parts[0])):
                return  # inside a start tag of several tokens
            if not format.continues and (yield from reader.accept(self._tags.end)):
                yield from reader.span()  # MiniMax M3 begins so if it chooses not to reason
        if call_format:
            # Text may come before and between the calls, unless the format has no opening marker.
            emit = partial(self._emit_before_calls, call_format)
            while (yield from reader.until(call_format.opening, emit)) is not None:
                self.complete = format.calls_forbidden and bool(call_format.opening)
                found = yield from self._parse_calls(call_format)
                if self.complete:
                    return
                if self._has_run_into_limit and (found or call_format.opening):
                    reader.skip_rest()
                elif not found:
                    self._emit_content(call_format.opening)
                if not call_format.opening:
                    break
        yield from reader.rest(self._emit_content)

    def _parse_harmony(self) -> Parse[None]:
        """Text with no header is content. The texts of several messages are joined with a newline."""
        format, reader = self._format, self._reader
        other_ends = (*harmony.HEADER_MARKERS, *harmony.TURN_ENDS)
        channel = harmony.ANALYSIS if format.thinking_begun else ""
        is_inside = format.thinking_begun or format.continues  # the prompt has the message's header
        while True:
            if not is_inside:
                if format.dialect and (yield from self._parse_calls(TOOL_CALL_FORMATS[format.dialect])):
                    self.complete |= not reader.ran_out  # the model now has to wait for the results
                    return
                header = yield from harmony.parse_header(reader)
                is_cut = self._has_run_into_limit
                self.complete |= not (is_cut or header.is_own)
                if self.complete or not header.is_own:
                    return
                channel = header.channel or channel
                emit = self._emit_reasoning if channel == harmony.ANALYSIS else self._emit_content
                if is_cut:
                    emit("" if header.is_call else harmony.without_cut_header(header.text))
                    return
                emit(header.text)
            if channel == harmony.ANALYSIS:
                found = yield from self._parse_reasoning(other_ends)
            else:
                found = yield from reader.until(harmony.END, self._emit_content, "", other_ends)
            if found is None or found in harmony.TURN_ENDS:
                self.complete = found is not None
                return
            self._joiners = dict.fromkeys(self._joiners, "\n")
            channel, is_inside = "" if found == harmony.END else channel, False

    def _parse_reasoning(self, other_ends: Sequence[str]) -> Parse[str | None]:
        """Returns the marker that has ended it."""
        self.in_reasoning = True
        yield from self._reader.span()
        found = yield from self._reader.until(self._tags.end, self._emit_reasoning, or_before=other_ends)
        self.in_reasoning = False
        return found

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
            if call_format.end_of_turn:
                self.complete = yield from reader.sees(call_format.end_of_turn)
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

    def _emit_before_calls(self, call_format: ToolCallFormat, text: str) -> None:
        """A part of the opening at a limit is taken for text, as "<" may be, unless it has a whole marker."""
        if self._has_run_into_limit and call_format.opening:
            start = partial_match_start(text, call_format.opening)
            if any(marker in text[start:] for marker in call_format.inner_markers):
                text = text[:start].rstrip(WHITESPACE)
        self._emit_content(text)

    def _emit_content(self, text: str) -> None:
        self._event.text += self._joined("text", text)

    def _emit_reasoning(self, text: str) -> None:
        self._event.reasoning += self._joined("reasoning", text)

    def _joined(self, field: str, text: str) -> str:
        self._reader.forget()
        if text:
            text, self._joiners[field] = self._joiners.get(field, "") + text, ""
        return text
