"""Converts between JSON and the values of formats that do not write their arguments as JSON."""

import json
from contextlib import suppress
from typing import Any

from pydantic_core import from_json

from kvbaton.router.text.schemas import json_types
from kvbaton.router.text.text_reader import Emit
from kvbaton.router.text.tool_formats.base import Calls

PYTHON_CONSTANTS = {"True": "true", "False": "false", "None": "null"}  # as chat templates write them


def arguments_of(text: str) -> dict[str, Any]:
    """Empty unless the text is a JSON object."""
    with suppress(ValueError):
        if isinstance(arguments := json.loads(text), dict):
            return arguments
    return {}


def as_json(text: str, types: list[str]) -> str:
    """The text is taken as a string if it is not JSON, or if only a string fits the parameter."""
    with suppress(ValueError):
        value = from_json(written := PYTHON_CONSTANTS.get(text.strip(), text.strip()), allow_inf_nan=False)
        if "string" not in types or (
            not isinstance(value, str) and json_types({"const": value}, {})[0] in types
        ):
            return written
    return dumps(text)


def string_adder(calls: Calls) -> Emit:
    """Adds texts to a JSON string that the arguments have begun."""
    return lambda text: calls.add_arguments(dumps(text)[1:-1])


def dumps(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)
