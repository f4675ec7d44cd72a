"""Renders a conversation with the model's own template, as transformers does, in Jinja's sandbox."""

import json
from datetime import datetime
from pathlib import Path
from typing import Any, NoReturn

import jinja2
from jinja2.ext import Extension, loopcontrols
from jinja2.nodes import Node
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from kvbaton.common.errors import KvbatonError
from kvbaton.common.model_files import ModelFiles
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


def special_tokens(files: ModelFiles) -> dict[str, str]:
    """bos_token, eos_token and the like, which the files give as strings or as objects."""
    entries = files.json("special_tokens_map.json") | files.json("tokenizer_config.json")
    texts = {
        k: v.get("content") if isinstance(v, dict) else v for k, v in entries.items() if k.endswith("_token")
    }
    return {name: text for name, text in texts.items() if isinstance(text, str)}


def read_template(files: ModelFiles, override: str | None = None) -> str:
    """Empty if the model has none. `override` is a file to use instead of the model's own."""
    path = Path(override).expanduser() if override else files.folder / "chat_template.jinja"
    try:
        if override or path.is_file():
            return path.read_text("utf-8-sig")
    except (OSError, UnicodeError) as error:
        raise KvbatonError(
            f"The chat template cannot be read: {error}. Give --chat-template a UTF-8 file."
        ) from None
    source = files.json("tokenizer_config.json").get("chat_template")
    if isinstance(source, list):
        source = next((named["template"] for named in source if named["name"] == "default"), None)
    return source or ""


class ChatTemplate:
    def __init__(self, source: str, special_tokens: dict[str, str]) -> None:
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
        self.source = source
        self._has_developer_role = any(quoted in source for quoted in ("'developer'", '"developer"'))
        detected = (name for name, format in TOOL_CALL_FORMATS.items() if format.template_marker in source)
        self._native_format = next(detected, None)  # None if the template has no support for tools
        self.tool_call_format = self._native_format or "qwen"
        self.supports_reasoning = THINK_START in source

    def render(
        self, messages: list[Message], tools: list[dict[str, Any]], template_kwargs: dict[str, Any]
    ) -> str:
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
