"""Reads the tokenizer that transformers would build from a model's files."""

import json
from typing import Any

from kvbaton.common.model_files import ModelFiles

_FLAGS = {"single_word": False, "lstrip": False, "rstrip": False, "normalized": False, "special": True}


def special_tokens(files: ModelFiles) -> dict[str, str]:
    """bos_token, eos_token and the like, which the files give as strings or as objects."""
    entries = files.json("special_tokens_map.json") | files.json("tokenizer_config.json")
    texts = {
        k: v.get("content") if isinstance(v, dict) else v for k, v in entries.items() if k.endswith("_token")
    }
    return {name: text for name, text in texts.items() if isinstance(text, str)}


def tokenizer_json(files: ModelFiles) -> bytes:
    """tokenizer.json, with the added tokens that only tokenizer_config.json has."""
    definition = files.json("tokenizer.json")
    added = definition.get("added_tokens", [])
    known, missing = {token["content"] for token in added}, dict[str, dict[str, Any]]()
    for id, token in files.json("tokenizer_config.json").get("added_tokens_decoder", {}).items():
        special = token.get("special", False)
        flags = _FLAGS | {"special": special, "normalized": not special}
        missing[token["content"]] = {"id": int(id), **{name: token.get(name, flags[name]) for name in flags}}
    # A named special token is matched whole, even if the files have it only as a word of the vocabulary.
    if isinstance(vocabulary := definition.get("model", {}).get("vocab"), dict):
        for text in vocabulary.keys() & special_tokens(files).values():
            missing.setdefault(text, {"id": vocabulary[text], **_FLAGS})
    if not (new := [token | {"content": text} for text, token in missing.items() if text not in known]):
        return (files.folder / "tokenizer.json").read_bytes()
    return json.dumps(
        definition | {"added_tokens": sorted(added + new, key=lambda token: token["id"])}
    ).encode()
