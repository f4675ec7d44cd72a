"""Renders a conversation with the model's own template, as transformers does, in a sandbox."""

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
from kvbaton.router.text.conversation import Turn, in_plain_text
from kvbaton.router.text.tool_call_parser import THINK
from kvbaton.router.text.tools import DIALECTS


class _GenerationTag(Extension):
    """`{% generation %}` marks the assistant's text for training, and changes nothing here."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> list[Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _refuse(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)  # Jinja's own escapes HTML


def special_tokens(files: ModelFiles) -> dict[str, str]:
    """bos_token, eos_token and the like, which the files give as strings or as objects."""
    entries = files.json("special_tokens_map.json") | files.json("tokenizer_config.json")
    texts = {
        k: v.get("content") if isinstance(v, dict) else v for k, v in entries.items() if k.endswith("_token")
    }
    return {name: text for name, text in texts.items() if isinstance(text, str)}


class ChatTemplate:
    def __init__(self, files: ModelFiles, given: str | None = None) -> None:
        """`given` is a file to use instead of the model's own."""
        path = Path(given).expanduser() if given else files.folder / "chat_template.jinja"
        try:
            own_file = given or path.is_file()
            source = (
                path.read_text("utf-8-sig")
                if own_file
                else files.json("tokenizer_config.json").get("chat_template")
            )
        except (OSError, UnicodeError) as error:
            raise KvbatonError(
                f"The chat template cannot be read: {error}. Give --chat-template a UTF-8 file."
            ) from None
        if isinstance(source, list):
            source = next((named["template"] for named in source if named["name"] == "default"), None)
        environment = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=[loopcontrols, _GenerationTag]
        )
        environment.filters["tojson"] = _to_json
        environment.globals.update(
            special_tokens(files),
            raise_exception=_refuse,
            strftime_now=lambda form: datetime.now().strftime(form),
        )
        try:
            self._template = environment.from_string(source) if source else None
        except jinja2.TemplateSyntaxError as error:
            raise KvbatonError(f"The chat template is broken at line {error.lineno}: {error}") from None
        self.source = source = source or ""
        self._knows_developer = any(quoted in source for quoted in ("'developer'", '"developer"'))
        self._dialect = next((name for name, dialect in DIALECTS.items() if dialect.sign in source), None)
        self.dialect, self.thinks = self._dialect or "qwen", THINK in source

    def render(self, turns: list[Turn], tools: list[dict[str, Any]], variables: dict[str, Any]) -> str:
        if self._template is None:
            raise KvbatonError(
                "This model has no chat template. Send a text prompt, or serve it with --chat-template.",
                param="messages",
            )
        if not self._knows_developer:
            turns = [turn | {"role": "system"} if turn["role"] == "developer" else turn for turn in turns]
        if self._dialect is None:
            turns, tools = in_plain_text(turns, tools), []
        own = {"messages": turns, "add_generation_prompt": True, "tools": tools or None}
        try:
            return self._template.render({"documents": None} | variables | own)
        except Exception as error:  # a template is a program, and this is its input's fault
            raise KvbatonError(
                f"The model's chat template refuses these messages: {str(error)[:500]}", param="messages"
            ) from None
