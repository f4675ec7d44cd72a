"""Refuses an adapter whose own chat template or tokenizer would be ignored. Routers use the base model's."""

from dataclasses import replace
from pathlib import Path

from kvbaton.common.errors import KvbatonError, excerpt
from kvbaton.common.model_files import ModelFiles
from kvbaton.common.tokenizer_files import eos_ids, special_tokens

_TEMPLATE_FILES = {"default": "chat_template.jinja", "tool_use": "additional_chat_templates/tool_use.jinja"}
_TOKEN_FILES = ("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json")
TOKENIZER_FILES = [*_TEMPLATE_FILES.values(), *_TOKEN_FILES]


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
    accepted = [_templates(base)]
    if override:
        accepted.append(dict.fromkeys(_TEMPLATE_FILES, _read(Path(override).expanduser())))
    for name, template in _templates(own).items():
        if all(each.get(name) != template for each in accepted):
            path = own.folder / _TEMPLATE_FILES[name]
            source = (
                path if path.is_file() else f"the chat_template of {own.folder / 'tokenizer_config.json'}"
            )
            flag = f"--chat-template {path}" if path.is_file() else "it as the file of --chat-template"
            raise KvbatonError(
                f"Its chat template, {source}, differs from the base model's, and a mesh has only one. Give "
                f"`kvbaton serve` {flag}, or remove it to use the routers' template."
            )


def _templates(files: ModelFiles) -> dict[str, str]:
    """By name. Template files win over the config."""
    paths = {name: files.folder / file for name, file in _TEMPLATE_FILES.items()}
    if found := {name: _read(path) for name, path in paths.items() if path.is_file()}:
        return found
    given = files.json("tokenizer_config.json").get("chat_template") or {}
    if isinstance(given, list):
        given = {each["name"]: each["template"] for each in given}
    named = given if isinstance(given, dict) else {"default": given}
    return {name: _normalized(named[name]) for name in _TEMPLATE_FILES if name in named}


def _read(path: Path) -> str:
    try:
        return _normalized(path.read_text("utf-8-sig"))
    except (OSError, UnicodeError) as error:
        raise KvbatonError(f"The chat template {path} cannot be read as UTF-8 text: {error}.") from None


def _normalized(template: str) -> str:
    """Jinja treats all line ends alike, and drops the last."""
    return template.replace("\r\n", "\n").removesuffix("\n")


def _token_ids(files: ModelFiles) -> dict[str, int]:
    definition, config = files.json("tokenizer.json"), files.json("tokenizer_config.json")
    words = definition.get("model", {}).get("vocab", {})
    ids: dict[str, int] = words if isinstance(words, dict) else {text: i for i, (text, _) in enumerate(words)}
    ids |= {token["content"]: token["id"] for token in definition.get("added_tokens", [])}
    ids |= {token["content"]: int(id) for id, token in config.get("added_tokens_decoder", {}).items()}
    return ids | files.json("added_tokens.json")
