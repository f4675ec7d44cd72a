"""Which matrices a quantization_config says that it left as floats.

The loader does not ask: it reads each matrix as it is stored. The memory plan does.
"""

import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import cache
from typing import Any

_LISTS = ("modules_to_not_convert", "ignored_layers", "ignore", "exclude_modules")


def patterns_of(raw: Mapping[str, Any]) -> tuple[str, ...]:
    """Regular expressions, each for the start of a name such as model.layers.0.mlp.up_proj."""
    return tuple(map(as_loaded, _given(raw)))


def as_loaded(name: str) -> str:
    """A name or a pattern, without the prefixes that the loader also drops."""
    return re.sub(r"language_model\\?\.", "", name).replace("backbone", "model")


def is_listed(patterns: tuple[str, ...], name: str) -> bool:
    return any(each.match(name) for each in _compiled(patterns))


def _given(raw: Mapping[str, Any]) -> Iterator[str]:
    entries = [str(each) for key in _LISTS if isinstance(raw.get(key), list) for each in raw[key]]
    yield from (each.removeprefix("re:") for each in entries if each.startswith("re:"))
    if names := [re.escape(each).replace(r"\*", ".*") for each in entries if not each.startswith("re:")]:
        yield rf"(.*\.)?({'|'.join(names)})(\.|$)"
    if isinstance(dynamic := raw.get("dynamic"), dict):
        yield from (key.removeprefix("-:") for key in dynamic if key.startswith("-:"))


@cache
def _compiled(patterns: tuple[str, ...]) -> list[re.Pattern[str]]:
    compiled = []
    for each in patterns:
        with suppress(re.error):  # the weights can be served without it
            compiled.append(re.compile(each))
    return compiled
