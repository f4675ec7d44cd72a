"""Renders a conversation with the model's own template, as transformers does, in a sandbox."""

import json
from collections.abc import Iterable
from datetime import datetime
from typing import Any, NoReturn

import jinja2
from jinja2.ext import Extension, loopcontrols
from jinja2.nodes import Node
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from kvbaton.common.errors import KvbatonError, excerpt, one_of
from kvbaton.common.model_files import ModelFiles
from kvbaton.protos.v1.router_pb2 import ChatMessage

ROLES = ("system", "developer", "user", "assistant")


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
    def __init__(self, files: ModelFiles) -> None:
        path = files.folder / "chat_template.jinja"
        source = (
            path.read_text("utf-8-sig")
            if path.is_file()
            else files.json("tokenizer_config.json").get("chat_template")
        )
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
            raise KvbatonError(
                f"The model's chat template is broken at line {error.lineno}: {error}"
            ) from None
        self._knows_developer = any(quoted in (source or "") for quoted in ("'developer'", '"developer"'))

    def render(self, messages: Iterable[ChatMessage]) -> str:
        if self._template is None:
            raise KvbatonError(
                "This model has no chat template. Send a text prompt instead.", param="messages"
            )
        conversation = [self._turn(message) for message in messages]
        if not conversation:
            raise KvbatonError("messages is empty. Give at least one.", param="messages")
        try:
            return self._template.render(
                messages=conversation, add_generation_prompt=True, tools=None, documents=None
            )
        except jinja2.TemplateError as error:
            raise KvbatonError(
                f"The model's chat template refuses these messages: {error}", param="messages"
            ) from None

    def _turn(self, message: ChatMessage) -> dict[str, str]:
        if message.role not in ROLES:
            raise KvbatonError(f"The role {excerpt(message.role)} is not {one_of(ROLES)}.", param="messages")
        role = "system" if message.role == "developer" and not self._knows_developer else message.role
        return {"role": role, "content": message.content} | ({"name": message.name} if message.name else {})
