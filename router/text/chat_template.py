"""Renders a conversation with the model's own template, as transformers does, in Jinja's sandbox."""

import json
import secrets
from contextlib import suppress
from copy import deepcopy
from datetime import datetime
from functools import partial
from typing import Any, NamedTuple, NoReturn

import jinja2
from jinja2.ext import Extension, loopcontrols
from jinja2.nodes import Node
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from kvbaton.common.errors import KvbatonError
from kvbaton.common.service import log
from kvbaton.router.text import tool_history
from kvbaton.router.text.call_text import rendered_with_call_text, with_text_before_calls
from kvbaton.router.text.conversation import Message, with_developer_as_system
from kvbaton.router.text.lost_text import Conversation, with_nothing_lost, with_system_in_last_question
from kvbaton.router.text.tool_formats import DEFAULT_FORMAT, detect_format
from kvbaton.router.text.tool_formats.base import ToolCallFormat
from kvbaton.router.text.tool_history import Tools


class _GenerationTag(Extension):
    """`{% generation %}` marks the assistant's text for training, and changes nothing here."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> list[Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


_LIST_CHANGES = ("append", "pop")
# Other names for enable_thinking, with their values for off and on: DeepSeek's and Kimi's, and MiniMax M3's.
_THINKING_SWITCHES = {"thinking": (False, True), "thinking_mode": ("disabled", "enabled")}


class _Sandbox(ImmutableSandboxedEnvironment):
    """Also lets a template keep a queue in a list, as some of Kimi's do."""

    def is_safe_attribute(self, obj: Any, attr: str, value: Any) -> bool:
        return (type(obj) is list and attr in _LIST_CHANGES) or super().is_safe_attribute(obj, attr, value)


def _raise_template_error(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)  # Jinja's own filter escapes HTML


def _as_parts(text: str) -> list[dict[str, str]]:
    return [{"type": "text", "text": text}]


class _ToolSupport(NamedTuple):
    """What a template can render. The rest is written into the messages as text."""

    tools_variable: str | None = None
    calls: bool = False
    null_content: bool = False  # it takes None as the content of a message that has only calls
    results: bool = False
    drops_call_text: bool = False  # it writes a message's calls without its text, or that after the results
    text_arguments: bool = False  # it takes a call's arguments as JSON text, and not as an object
    reasoning_key: str = "reasoning_content"  # where it looks for a message's reasoning


class ChatTemplate:
    def __init__(
        self, source: str, special_tokens: dict[str, str], tool_use: str = "", parser: str = "auto"
    ) -> None:
        """`tool_use` is a template for chats with tools. It is ignored if its calls cannot be parsed.

        `parser` is --tool-call-parser.
        """
        changes_lists = any(f".{method}(" in source for method in _LIST_CHANGES)
        environment = (_Sandbox if changes_lists else ImmutableSandboxedEnvironment)(
            trim_blocks=True, lstrip_blocks=True, extensions=[loopcontrols, _GenerationTag]
        )
        environment.filters["tojson"] = _to_json
        environment.globals.update(
            special_tokens,
            raise_exception=_raise_template_error,
            strftime_now=lambda form: datetime.now().strftime(form),
        )
        try:
            self._template = environment.from_string(source) if source else None
        except jinja2.TemplateSyntaxError as error:
            raise KvbatonError(f"The chat template is broken at line {error.lineno}: {error}") from None
        self._has_developer_role = any(quoted in source for quoted in ("'developer'", '"developer"'))
        self._own_format = detect_format(source, parser)
        try:
            second = ChatTemplate(tool_use, special_tokens, parser=parser) if tool_use else None
        except KvbatonError as error:
            log.warning("The template tool_use is ignored. %s", error.message)
            second = None
        self._for_tools: ChatTemplate | None = second if second and second._own_format else None
        self.tool_call_format: ToolCallFormat = (self._for_tools or self)._own_format or DEFAULT_FORMAT
        self._changes_lists = changes_lists
        self._switches = [] if "enable_thinking" in source else [*filter(self._is_switch, _THINKING_SWITCHES)]
        self._reads_messages = "messages" in source
        self._needs_parts = not self._shows("_TEXT_") and self._shows(_as_parts("_TEXT_"))
        self._moves_system = self._probe_system()
        self._support = self._probe(has_tool_role=any(quoted in source for quoted in ("'tool'", '"tool"')))

    def render(self, messages: list[Message], tools: Tools, variables: dict[str, Any]) -> str:
        prompt = self._render_whole(messages, tools, variables)
        if variables.get("documents"):
            without = None
            with suppress(KvbatonError):  # the template needs them
                without = self._render_whole(messages, tools, variables | {"documents": None})
            if prompt == without:
                raise KvbatonError(
                    "The model's chat template leaves out documents, so the model would not see them. "
                    "Put their text in a message.",
                    param="documents",
                )
        return prompt

    def _render_whole(self, messages: list[Message], tools: Tools, variables: dict[str, Any]) -> str:
        if tools and self._for_tools:
            return self._for_tools._render_whole(messages, tools, variables)
        if self._template is None:
            raise KvbatonError(
                "This model has no chat template. Send a text prompt, or serve it with --chat-template.",
                param="messages",
            )
        if not self._has_developer_role:
            messages = with_developer_as_system(messages)
        causes = []
        for repaired in tool_history.repairs(messages, tools):
            for no_tools in (None,) if tools else (None, list[Any]()):  # a template for tool use needs a list
                render = partial(self._render_fitted, variables={"tools": no_tools} | variables)
                try:
                    prompt = render(chat := self._fit(*repaired))
                    if not self._reads_messages:
                        return prompt
                    whole = with_nothing_lost(chat, render, self.tool_call_format)
                    return prompt if whole is chat else render(whole)
                except KvbatonError:
                    raise
                except Exception as error:  # a template can raise anything, and the messages are the cause
                    causes.append(str(error)[:500])
        raise KvbatonError(
            f"The model's chat template refuses these messages: {causes[-1]}", param="messages"
        )

    def render_open_ended(self, messages: list[Message], tools: Tools, variables: dict[str, Any]) -> str:
        """The prompt up to the end of the last message's text, without what the template writes after it."""
        *earlier, last = messages
        if "tool_calls" in last:
            message = "The last message has tool calls, so its text cannot be continued. Add their results."
            raise KvbatonError(message, param="continue_final_message")
        mark = secrets.token_hex(16)
        rendered = self.render([*earlier, last | {"content": f"{last['content']}{mark} "}], tools, variables)
        before, found, after = rendered.partition(mark)
        if not found:
            message = "The chat template leaves out the last message's text, so that cannot be continued."
            raise KvbatonError(message, param="continue_final_message")
        return before if after.startswith(" ") else before.rstrip()  # the template trims its messages

    def generation_prompt(self, variables: dict[str, Any]) -> str:
        """What the template adds after a last message to begin the answer. Empty if that is not clear."""
        question: list[Message] = [{"role": "user", "content": "?"}]
        with suppress(KvbatonError):
            without = self._render_whole(question, [], variables | {"add_generation_prompt": False})
            whole = self._render_whole(question, [], variables)
            return whole[len(without) :] if whole.startswith(without) else ""
        return ""

    def _fit(self, messages: list[Message], tools: Tools) -> Conversation:
        messages = self.tool_call_format.with_own_ids(messages)
        if not self._support.calls:
            messages = tool_history.with_calls_as_text(messages, self.tool_call_format)
        elif self._support.drops_call_text and not self.tool_call_format.opening_in_prompt:
            messages = with_text_before_calls(messages)
        if not self._support.results:
            messages = tool_history.with_results_as_text(messages)
        if not self._support.tools_variable:
            messages, tools = tool_history.with_tools_as_text(messages, tools, self.tool_call_format), []
        return with_system_in_last_question(messages) if self._moves_system else messages, tools

    def _render_fitted(self, chat: Conversation, variables: dict[str, Any]) -> str:
        (messages, tools), support = chat, self._support
        if tools and support.tools_variable:
            variables = variables | {support.tools_variable: tools}

        def render(turns: list[Message]) -> str:
            if support.text_arguments:
                turns = tool_history.with_arguments_as_text(turns)
            if (key := support.reasoning_key) != "reasoning_content":
                turns = [m | {key: m["reasoning_content"]} if "reasoning_content" in m else m for m in turns]
            if self._needs_parts:
                turns = [m | {"content": _as_parts(m["content"])} for m in turns]
            elif support.calls and support.null_content:
                turns = [m | {"content": m["content"] or None} if "tool_calls" in m else m for m in turns]
            return self._render(turns, variables)

        if support.drops_call_text and self.tool_call_format.opening_in_prompt:
            return rendered_with_call_text(messages, render, self.tool_call_format)
        return render(messages)

    def _render(self, messages: list[Message], variables: dict[str, Any]) -> str:
        defaults: dict[str, Any] = {"documents": None, "tools": None, "add_generation_prompt": True}
        for name in self._switches if "enable_thinking" in variables else ():
            defaults[name] = _THINKING_SWITCHES[name][bool(variables["enable_thinking"])]
        context = defaults | variables | {"messages": messages}
        context = deepcopy(context) if self._changes_lists else context  # the chat is rendered several times
        return self._template.render(context) if self._template else ""

    def _shows(self, content: Any) -> bool:
        """Whether a user's message with this content appears in the prompt."""
        with suppress(Exception):
            return "_TEXT_" in self._render([{"role": "user", "content": content}], {})
        return False

    def _is_switch(self, name: str) -> bool:
        """Whether the variable decides how the answer begins.

        In Granite 3's templates `thinking` adds instructions, which put markup into the answer's content.
        """
        question = [{"role": "user", "content": "_QUESTION_"}]
        with suppress(Exception):
            off, on = (self._render(question, {name: value}) for value in _THINKING_SWITCHES[name])
            return on.rpartition("_QUESTION_")[2] != off.rpartition("_QUESTION_")[2]
        return False

    def _probe_system(self) -> bool:
        """Whether the system text is written only into a last message of the user's, as by Mistral NeMo."""
        roles = ("system", "user", "assistant", "user")
        chat = [{"role": role, "content": f"_{role}_"} for role in roles]
        with suppress(Exception):
            after_answer = self._render(chat, {}).partition("_assistant_")[2]
            return "_system_" in after_answer and "_system_" not in self._render(chat[:-1], {})
        return False

    def _probe(self, has_tool_role: bool) -> _ToolSupport:
        """Renders a round of tool use, to see which of its parts appear in the prompt."""
        schema = {"type": "object", "properties": {"x": {"type": "string", "description": "A text."}}}
        tools = [
            {"type": "function", "function": {"name": "f", "description": "A tool.", "parameters": schema}}
        ]
        call = {
            "id": "123456789",
            "type": "function",
            "function": {"name": "f", "arguments": {"x": "_CALL_"}},
        }
        question = {"role": "user", "content": "_QUESTION_"}
        result = {"role": "tool", "content": "_RESULT_", "tool_call_id": call["id"]}

        text_arguments = False

        def rendered(
            content: str | None = "",
            variable: str = "tools",
            turns: int = 3,
            as_text: bool = False,
            key: str = "",
        ) -> str:
            """`key` is where the answer has its reasoning."""
            answer = {"role": "assistant", "content": content, "tool_calls": [call]}
            chat: list[Message] = [question, answer | ({key: "_REASONING_"} if key else {}), result]
            if text_arguments:
                chat = tool_history.with_arguments_as_text(chat)
            if as_text:
                chat = tool_history.with_calls_as_text(chat, self.tool_call_format)
            with suppress(Exception):
                return self._render(chat[:turns], {variable: tools})
            return ""

        if not self._own_format:  # the model is asked to write calls in the default format
            shows_results = "_RESULT_" in rendered() and "_RESULT_" in rendered(as_text=True)
            return _ToolSupport(results=has_tool_role and shows_results)
        text_arguments = not (rendered() or rendered(None))  # if an object is refused, text is tried
        if not (rendered() or rendered(None)):  # it needs more than this chat has, so nothing can be learnt
            return _ToolSupport("tools", calls=True, results=True)
        # SmolLM3's template has a variable of its own.
        variables = [
            name
            for name in ("tools", "xml_tools")
            if rendered(turns=1, variable=name) != rendered(turns=1, variable="_")
        ]
        before_arguments, has_call, _ = rendered().partition("_QUESTION_")[2].partition("_CALL_")
        has_opening = bool(has_call) and self._own_format.opening_in_prompt in before_arguments
        keys = ("reasoning_content", "thinking", "reasoning")
        key = next((key for key in keys if "_REASONING_" in rendered(key=key)), keys[0])
        before_result = rendered("_TEXT_", key=key).partition("_RESULT_")[0]
        return _ToolSupport(
            tools_variable=next(iter(variables), None),
            calls="_CALL_" in rendered(),
            null_content="_CALL_" in rendered(None) and "None" not in rendered(None),
            results="_RESULT_" in rendered(),
            drops_call_text=has_opening and "_TEXT_" not in before_result,
            text_arguments=text_arguments,
            reasoning_key=key,
        )
