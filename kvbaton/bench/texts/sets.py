"""Reads the prompts of `agent`, `rollouts` and `schema`.

There are two sets, each a TOML file in this folder. Tune on `tuning` alone, so that the figures of `held-out`
show what a change does for text that it was not fitted to.
"""

import json
import tomllib
from dataclasses import dataclass
from importlib.resources import files
from typing import Any, Self

from kvbaton.common.errors import KvbatonError, excerpt, one_of

SET_NAMES = ("held-out", "tuning")
TASK_INSTRUCTION = "Solve the task. Show your reasoning briefly, and then give the answer."
RECORD_INSTRUCTION = "Put the facts of the user's record into JSON. Add nothing that it does not say."

Json = dict[str, Any]


@dataclass(frozen=True)
class Turn:
    result: str  # of a tool
    request: str

    @property
    def text(self) -> str:
        return f"<tool_response>\n{self.result}</tool_response>\n\n{self.request}"


@dataclass(frozen=True)
class Record:
    text: str
    schema: Json


@dataclass(frozen=True)
class TextSet:
    system_prompt: str  # with the tools
    call_schema: Json  # of a call to any one of them
    conversations: list[list[Turn]]
    tasks: list[str]
    records: list[Record]

    @classmethod
    def read(cls, name: str) -> Self:
        if name not in SET_NAMES:
            raise KvbatonError(f"There are no --texts {excerpt(name)}. Choose {one_of(SET_NAMES)}.")
        texts = tomllib.loads((files(__package__) / f"{name}.toml").read_text("utf-8"))
        tools = [tool | {"parameters": _object(tool["parameters"])} for tool in texts["tools"]]
        calls = [
            _object({"name": {"const": tool["name"]}, "arguments": tool["parameters"]}) for tool in tools
        ]
        return cls(
            texts["system_prompt"].replace("{tools}", "\n".join(map(json.dumps, tools))),
            {"anyOf": calls},
            [[Turn(**turn) for turn in each["turns"]] for each in texts["conversations"]],
            texts["tasks"],
            [Record(record["text"], _object(record["keys"])) for record in texts["records"]],
        )


def _object(properties: Json) -> Json:
    """The schema of an object with exactly these keys. A type's name is short for a schema of that type."""
    schemas = {key: {"type": each} if isinstance(each, str) else each for key, each in properties.items()}
    return {"type": "object", "properties": schemas, "required": list(schemas), "additionalProperties": False}
