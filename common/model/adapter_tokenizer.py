"""Refuses an adapter whose own chat template or tokenizer would be ignored. Routers use the base model's."""

from dataclasses import replace
from pathlib import Path

from kvbaton.common.errors import KvbatonError, excerpt
from kvbaton.common.model.files import TEMPLATE_FILES, ModelFiles
from kvbaton.common.model.template_files import Templates, read_templates
from kvbaton.common.model.tokenizer_files import eos_ids, special_tokens

_TOKEN_FILES = ("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json")
TOKENIZER_FILES = [*TEMPLATE_FILES, *_TOKEN_FILES]


def check_tokenizer(folder: Path, base: ModelFiles, chat_template: str | None) -> None:
    """`folder` is the adapter's, and `chat_template` is the file of --chat-template."""
    own = replace(base, folder=folder)
    _check_templates(own, base, chat_template)
    tokens, named = _token_ids(own), special_tokens(own)
    if not (tokens or named):
        return
    known = _token_ids(base)
    for text, id in tokens.items():
        # Trainers often add a token for padding, which is in no prompt.
        if known.get(text) != id and text != named.get("pad_token"):
            raise KvbatonError(
                f"Its tokenizer has {excerpt(text)} as token {id}, and the base model's does not. Serve a "
                f"copy of the base model with the tokenizer files from {folder}, or remove them from there."
            )
    if (end := named.get("eos_token")) in known and known[end] not in eos_ids(base):
        raise KvbatonError(
            f"Its tokenizer ends an answer with {excerpt(end)}, and the base model does not. Serve a copy "
            f"of the base model with {known[end]} added to eos_token_id in generation_config.json."
        )


def _check_templates(own: ModelFiles, base: ModelFiles, override: str | None) -> None:
    accepted = [read_templates(base).for_comparison()]
    if override:
        template = read_templates(base, override).for_comparison().default
        accepted.append(Templates(template, template))
    for file, template, *others in zip(
        TEMPLATE_FILES, read_templates(own).for_comparison(), *accepted, strict=True
    ):
        if template and template not in others:
            path = own.folder / file
            source = (
                path if path.is_file() else f"the chat_template of {own.folder / 'tokenizer_config.json'}"
            )
            flag = f"--chat-template {path}" if path.is_file() else "it as the file of --chat-template"
            raise KvbatonError(
                f"Its chat template, {source}, differs from the base model's, and a mesh has only one. Give "
                f"`kvbaton serve` {flag}, or remove it to use the routers' template."
            )


def _token_ids(files: ModelFiles) -> dict[str, int]:
    definition, config = files.json("tokenizer.json"), files.json("tokenizer_config.json")
    words = definition.get("model", {}).get("vocab", {})
    ids: dict[str, int] = words if isinstance(words, dict) else {text: i for i, (text, _) in enumerate(words)}
    ids |= {token["content"]: token["id"] for token in definition.get("added_tokens", [])}
    ids |= {token["content"]: int(id) for id, token in config.get("added_tokens_decoder", {}).items()}
    return ids | files.json("added_tokens.json")
