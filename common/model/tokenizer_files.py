"""Reads a model's tokenizer: tokenizer.json, with what the files beside it add or change."""

import json
from typing import Any

from kvbaton.common.model.files import ModelFiles

_FLAGS = {"single_word": False, "lstrip": False, "rstrip": False, "normalized": False, "special": True}
_TOKEN_FILES = ("special_tokens_map.json", "tokenizer_config.json")  # the later one wins
# With these classes, transformers takes tokenizer.json as it is, whatever options the config has.
_GENERIC_CLASSES = ("PreTrainedTokenizerFast", "TokenizersBackend")
_SPACE = "\N{LOWER ONE EIGHTH BLOCK}"  # SentencePiece's form of a space
_SPACE_BEFORE_EACH_PIECE = {
    "type": "Sequence",
    "normalizers": [
        {"type": "Prepend", "prepend": _SPACE},
        {"type": "Replace", "pattern": {"String": " "}, "content": _SPACE},
    ],
}


def special_tokens(files: ModelFiles) -> dict[str, str]:
    """bos_token, eos_token and the like."""
    entries = {name: value for file in _TOKEN_FILES for name, value in files.json(file).items()}
    return {
        name: text for name, value in entries.items() if name.endswith("_token") and (text := _text(value))
    }


def eos_ids(files: ModelFiles, definition: bytes | None = None) -> frozenset[int]:
    """The tokens that end an answer, and so a grammar too: all that any of the files calls its end.

    `definition` is `tokenizer_json(files)`, for a caller that has it.
    """
    config, ids = files.json("config.json"), set[int]()
    for source in (config, config.get("text_config") or {}, files.json("generation_config.json")):
        value = source.get("eos_token_id")
        ids.update([value] if isinstance(value, int) else value or [])
    texts = {_text(files.json(file).get("eos_token")) for file in _TOKEN_FILES}
    added = json.loads(definition or tokenizer_json(files)).get("added_tokens", [])
    ids.update(token["id"] for token in added if token["content"] in texts)
    return frozenset(id for id in ids if 0 <= id < files.config.vocabulary)


def adds_bos(files: ModelFiles) -> bool | None:
    """Whether a text prompt gets a BOS. None leaves that to tokenizer.json."""
    return _option(files, "add_bos_token")


def tokenizer_json(files: ModelFiles) -> bytes:
    definition = files.json("tokenizer.json")
    changes = {"added_tokens": _added_tokens(files, definition)} | _prefix_space(files, definition)
    if all(definition.get(name) == value for name, value in changes.items()):
        return (files.folder / "tokenizer.json").read_bytes()
    return json.dumps(definition | changes).encode()


def _added_tokens(files: ModelFiles, definition: dict[str, Any]) -> list[dict[str, Any]]:
    tokens = {token["content"]: token for token in definition.get("added_tokens", [])}
    for id, token in files.json("tokenizer_config.json").get("added_tokens_decoder", {}).items():
        text, special = token["content"], token.get("special", False)
        new = {"id": int(id), "content": text, **_FLAGS, "special": special, "normalized": not special}
        known, flags = tokens.get(text, new), {name: token[name] for name in _FLAGS if name in token}
        tokens[text] = known | flags | {"special": special or known.get("special", False)}
    # A named special token is matched whole, even if the files have it only as a word of the vocabulary.
    named = set(special_tokens(files).values())
    for entries in map(files.json, _TOKEN_FILES):
        listed = entries.get("extra_special_tokens") or entries.get("additional_special_tokens") or []
        listed = listed.values() if isinstance(listed, dict) else listed
        named.update(map(_text, [entries.get("eos_token"), *listed]))
    vocabulary = definition.get("model", {}).get("vocab", {})
    if isinstance(vocabulary, list):  # a Unigram model's pieces, with their scores
        vocabulary = {text: id for id, (text, _) in enumerate(vocabulary)}
    for text in named & vocabulary.keys():
        tokens.setdefault(text, {"id": vocabulary[text], "content": text, **_FLAGS})
    return sorted(tokens.values(), key=lambda token: token["id"])


def _prefix_space(files: ModelFiles, definition: dict[str, Any]) -> dict[str, Any]:
    """The stages that `add_prefix_space` and `legacy` change.

    The first puts a space before the text. With `legacy`, one follows each special token too.
    """
    if files.config.family != "llama":  # transformers ignores them too, as for Mistral and Phi-3
        return {}
    prefix, legacy = _option(files, "add_prefix_space"), _option(files, "legacy")
    splitter, decoder = definition.get("pre_tokenizer") or {}, definition.get("decoder") or {}
    if splitter.get("type") == "ByteLevel" and prefix is not None:
        return {"pre_tokenizer": splitter | {"add_prefix_space": prefix}}
    changes: dict[str, Any] = {}
    if not splitter and definition.get("normalizer") == _SPACE_BEFORE_EACH_PIECE:
        if prefix is not False and legacy is not False:
            return {}
        splitter = {"type": "Metaspace", "replacement": _SPACE, "prepend_scheme": "always", "split": False}
        changes["normalizer"] = None
    if splitter.get("type") != "Metaspace" or not (scheme := splitter.get("prepend_scheme")):
        return {}
    if prefix is False or (prefix is None and scheme == "never"):
        scheme = "never"
    elif legacy is not None or scheme == "never":
        scheme = "always" if legacy else "first"
    if prefix is not None and decoder.get("type") == "Sequence":  # decoding takes that space off again
        strip = [{"type": "Strip", "content": " ", "start": 1, "stop": 0}] * prefix
        others = [step for step in decoder["decoders"] if step["type"] != "Strip"]
        changes["decoder"] = decoder | {"decoders": others + strip}
    return changes | {"pre_tokenizer": splitter | {"prepend_scheme": scheme}}


def _option(files: ModelFiles, name: str) -> bool | None:
    config = files.json("tokenizer_config.json")
    applies = isinstance(config.get(name), bool) and config.get("tokenizer_class") not in _GENERIC_CLASSES
    return config[name] if applies else None


def _text(token: Any) -> str:
    """The files give a token as a string or as an object. Anything else has no text."""
    text = token.get("content") if isinstance(token, dict) else token
    return text if isinstance(text, str) else ""
