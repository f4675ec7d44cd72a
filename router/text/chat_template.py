"""Renders a conversation with the model's own template, as transformers does, in Jinja's sandbox."""

import json
from datetime import datetime
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

import jinja2
from jinja2.ext import Extension, loopcontrols
from jinja2.nodes import Node
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from kvbaton.common.errors import KvbatonError
from kvbaton.common.model_files import ModelFiles
from kvbaton.common.service import log
from kvbaton.router.text.conversation import Message, tools_as_plain_text
from kvbaton.router.text.tool_call_parser import THINK_START
from kvbaton.router.text.tools import TOOL_CALL_FORMATS


class _GenerationTag(Extension):
    """`{% generation %}` marks the assistant's text for training, and changes nothing here."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> list[Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _raise_template_error(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)  # Jinja's own filter escapes HTML


class Templates(NamedTuple):
    """Each is empty if the model has none."""

    default: str
    tool_use: str = ""


def read_templates(files: ModelFiles, override: str | None = None) -> Templates:
    """`override` is a file to use instead. As in transformers, template files win over the config."""
    if override:
        return Templates(_read(Path(override).expanduser()))
    paths = [files.folder / "chat_template.jinja", files.folder / "additional_chat_templates/tool_use.jinja"]
    if any(path.is_file() for path in paths):
        return Templates(*(_read(path) if path.is_file() else "" for path in paths))
    source = files.json("tokenizer_config.json").get("chat_template")
    if isinstance(source, list):
        source = {named["name"]: named["template"] for named in source}
    if isinstance(source, dict):
        return Templates(source.get("default", ""), source.get("tool_use", ""))
    return Templates(source or "")


def _read(path: Path) -> str:
    try:
        return path.read_text("utf-8-sig")
    except (OSError, UnicodeError) as error:
        raise KvbatonError(
            f"The chat template cannot be read: {error}. Give --chat-template a UTF-8 file."
        ) from None


class ChatTemplate:
    def __init__(self, source: str, special_tokens: dict[str, str], tool_use: str = "") -> None:
        """`tool_use` is a template for chats with tools. It is ignored if its calls cannot be parsed."""
        environment = ImmutableSandboxedEnvironment(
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
        detected = (name for name, format in TOOL_CALL_FORMATS.items() if format.template_marker in source)
        self._native_format: str | None = next(
            detected, None
        )  # None if the template has no support for tools
        try:
            second = ChatTemplate(tool_use, special_tokens) if tool_use else None
        except KvbatonError as error:
            log.warning("The template tool_use is ignored. %s", error.message)
            second = None
        self._for_tools: ChatTemplate | None = second if second and second._native_format else None
        self.tool_call_format: str = (self._for_tools or self)._native_format or "qwen"
        self.supports_reasoning = THINK_START in source

    def render(
        self, messages: list[Message], tools: list[dict[str, Any]], template_kwargs: dict[str, Any]
    ) -> str:
        if tools and self._for_tools:
            return self._for_tools.render(messages, tools, template_kwargs)
        if self._template is None:
            raise KvbatonError(
                "This model has no chat template. Send a text prompt, or serve it with --chat-template.",
                param="messages",
            )
        if not self._has_developer_role:
            messages = [m | {"role": "system"} if m["role"] == "developer" else m for m in messages]
        if self._native_format is None:
            messages, tools = tools_as_plain_text(messages, tools), []
        reserved = {"messages": messages, "add_generation_prompt": True, "tools": tools or None}
        try:
            return self._template.render({"documents": None} | template_kwargs | reserved)
        except Exception as error:  # a template can raise anything, and the messages are the cause
            raise KvbatonError(
                f"The model's chat template refuses these messages: {str(error)[:500]}", param="messages"
            ) from None
