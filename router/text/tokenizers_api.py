"""The calls that differ between versions 0.x and 1.x of the `tokenizers` library.

Both are supported because pip picks 1.x in an empty environment, while transformers requires 0.x.
They give the same tokens. In 1.x a tokenizer must be compiled before it can encode or decode.
"""

import os
from typing import Any

import tokenizers

_IS_V1 = hasattr(tokenizers.Tokenizer, "compile")


def use_one_thread() -> None:
    """The router encodes one prompt in each call, so the library's thread pool would only take cores."""
    if _IS_V1:
        vars(tokenizers)["set_max_threads"](1)
    else:
        os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")


def compiled(definition: Any) -> Any:
    """A tokenizer that is ready for use, and that neither truncates nor pads."""
    if _IS_V1:
        definition.truncation = definition.padding = None
        return definition.compile()
    definition.no_truncation()
    definition.no_padding()
    return definition


def without_added_tokens(definition: Any) -> Any:
    """A definition that shares the model of this one and splits text the same way."""
    copy = tokenizers.Tokenizer(definition.model)
    for stage in ("normalizer", "pre_tokenizer", *(["piece_normalizer"] if _IS_V1 else [])):
        setattr(copy, stage, getattr(definition, stage))
    return copy


def added_tokens(tokenizer: Any) -> dict[int, tokenizers.AddedToken]:
    return dict(tokenizer.added_tokens if _IS_V1 else tokenizer.get_added_tokens_decoder())


def encode(tokenizer: Any, text: str, add_special_tokens: bool = False) -> list[int]:
    """Releases the GIL while it works, which in 0.x only the batch form does."""
    encode_batch = tokenizer.encode_batch if _IS_V1 else tokenizer.encode_batch_fast
    ids: list[int] = encode_batch([text], add_special_tokens=add_special_tokens)[0].ids
    return ids
