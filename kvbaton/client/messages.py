"""The clients' option and result types, and their conversion from the router's protobuf messages."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal, Self, TypedDict, cast

from google.protobuf.json_format import MessageToDict
from google.protobuf.message import Message

from kvbaton.protos.v1 import router_pb2 as pb
from kvbaton.protos.v1 import types_pb2

DEFAULT_ADDRESS = "127.0.0.1:50051"

Json = Mapping[str, Any]
Prompt = str | Sequence[int] | Sequence[Json]  # text, token ids or OpenAI-style chat messages
FinishReason = Literal["stop", "length", "tool_calls"]
_FINISH_REASONS: dict[int, FinishReason] = {
    types_pb2.FINISH_REASON_STOP: "stop",
    types_pb2.FINISH_REASON_LENGTH: "length",
    types_pb2.FINISH_REASON_TOOL_CALLS: "tool_calls",
}


class ChatOptions(TypedDict, total=False):
    """These have the same form as in OpenAI's API."""

    tools: Sequence[Json] | None
    tool_choice: str | Json | None
    parallel_tool_calls: bool | None
    chat_template_kwargs: Json | None
    add_generation_prompt: bool | None
    continue_final_message: bool | None


class Options(ChatOptions, total=False):
    """The fields of `Sampling`, five of `GenerateRequest`, and a deadline. None means the default."""

    model: str | None
    request_id: str | None
    traceparent: str | None
    add_special_tokens: bool | None
    fit_max_tokens: bool | None
    n: int | None
    max_tokens: int | None
    min_tokens: int | None
    temperature: float | None
    top_p: float | None
    top_k: int | None
    min_p: float | None
    seed: int | None
    presence_penalty: float | None
    frequency_penalty: float | None
    repetition_penalty: float | None
    logit_bias: Mapping[int, float] | None
    stop: str | Sequence[str] | None
    stop_token_ids: Sequence[int] | None
    include_stop_str_in_output: bool | None
    skip_special_tokens: bool | None
    ignore_eos: bool | None
    logprobs: bool | None
    cache_salt: str | None
    priority: int | None
    batch_id: str | None
    top_logprobs: int | None
    echo: bool | None
    json_schema: Json | str | None
    regex: str | None
    choice: Sequence[str] | None
    grammar: str | None
    timeout: float | None  # seconds for the whole request


@dataclass(frozen=True, slots=True)
class Usage:
    prompt_tokens: int
    completion_tokens: int
    cached_tokens: int
    reasoning_tokens: int = 0


@dataclass(frozen=True, slots=True)
class Token:
    id: int
    bytes: bytes  # may be only part of a UTF-8 character
    logprob: float | None  # None for a prompt's first token, and if it was lost with a router
    top: tuple["Token", ...] = ()
    special: bool = False

    @classmethod
    def of(cls, report: pb.TokenReport) -> "Token":
        logprob = report.logprob if report.HasField("logprob") else None
        return cls(report.id, report.bytes, logprob, tuple(map(cls.of, report.top)), report.special)


@dataclass(frozen=True, slots=True)
class Echo:
    text: str
    tokens: list[Token]  # with logprobs


@dataclass(frozen=True, slots=True)
class ToolCall:
    """In an event this is a delta, and only a call's first delta has the id and the name."""

    index: int
    id: str
    name: str
    arguments: str  # JSON


def merge_tool_call_deltas(deltas: Iterable[ToolCall]) -> list[ToolCall]:
    calls: dict[int, ToolCall] = {}
    for delta in deltas:
        so_far = calls.get(delta.index)
        calls[delta.index] = (
            replace(so_far, arguments=so_far.arguments + delta.arguments) if so_far else delta
        )
    return list(calls.values())


@dataclass(frozen=True, slots=True)
class Event:
    """The first event of a stream has no tokens: it says that the request was accepted."""

    request_id: str
    seed: int
    choice: int
    offset: int
    token_ids: list[int]
    text: str
    logprobs: list[float | None]
    finish_reason: FinishReason | None
    usage: Usage | None  # in the last event
    timings: dict[str, float] | None = None  # with the usage: the seconds in each phase
    reasoning: str = ""
    tool_calls: Sequence[ToolCall] = ()
    tokens: Sequence[Token] = ()  # with logprobs
    echo: Echo | None = None  # if asked for, in each choice's first event
    prompt_tokens: int = 0
    stop_string: str = ""  # with the finish reason, if a stop string ended the choice

    @classmethod
    def of(cls, event: pb.Event, first: pb.Event, with_tokens: bool = True) -> Self:
        def tokens(reports: Iterable[pb.TokenReport]) -> list[Token]:
            return list(map(Token.of, reports)) if with_tokens else []

        usage = event.usage if event.HasField("usage") else None
        return cls(
            request_id=first.request_id,
            seed=first.seed,
            choice=event.choice,
            offset=event.offset,
            token_ids=event.token_ids[:],
            text=event.text,
            logprobs=list(map(_known, event.logprobs)),
            finish_reason=_FINISH_REASONS.get(event.finish_reason),
            usage=Usage(**_fields(usage)) if usage else None,
            timings=_fields(event.timings) if usage and event.HasField("timings") else None,
            reasoning=event.reasoning,
            tool_calls=merge_tool_call_deltas(ToolCall(**_fields(c)) for c in event.tool_calls)
            if event.tool_calls
            else (),
            tokens=tokens(event.tokens) if event.tokens else (),
            echo=Echo(event.echo.text, tokens(event.echo.tokens)) if event.HasField("echo") else None,
            prompt_tokens=first.prompt_tokens,
            stop_string=event.stop_string,
        )


@dataclass(slots=True)
class Choice:
    text: str = ""
    token_ids: list[int] = field(default_factory=list)
    logprobs: list[float | None] = field(default_factory=list)
    finish_reason: FinishReason | None = None
    reasoning: str = ""
    tool_calls: list[ToolCall] = field(default_factory=list)
    tokens: list[Token] = field(default_factory=list)
    echo: Echo | None = None
    stop_string: str = ""

    def add(self, event: Event) -> None:
        self.text += event.text
        self.token_ids += event.token_ids
        self.logprobs += event.logprobs
        self.finish_reason, self.stop_string = event.finish_reason, event.stop_string
        self.reasoning += event.reasoning
        self.tokens += event.tokens
        self.echo = self.echo or event.echo
        if event.tool_calls:
            self.tool_calls = merge_tool_call_deltas([*self.tool_calls, *event.tool_calls])


@dataclass(frozen=True, slots=True)
class Completion:
    request_id: str
    seed: int
    choices: list[Choice]
    usage: Usage
    timings: dict[str, float] | None = None

    @property
    def text(self) -> str:
        """The text of the first choice."""
        return self.choices[0].text

    @classmethod
    def of(cls, events: Iterable[Event]) -> Self:
        """Joins all the events of one request."""
        choices: dict[int, Choice] = {}
        for event in events:
            choices.setdefault(event.choice, Choice()).add(event)
        return cls(
            event.request_id,
            event.seed,
            [choices[i] for i in sorted(choices)],
            cast(Usage, event.usage),
            event.timings,
        )


def status_json(status: pb.StatusResponse) -> dict[str, Any]:
    """The JSON that `/status` and `kvbaton status --json` return."""
    groups = [
        _fields(group.info)
        | _fields(group.load)
        | {
            "role": _enum_suffix(types_pb2.Role.Name(group.info.role)),
            "state": group.state,
            "problem": group.problem,
        }
        | {"pids": list(group.info.pids), "fingerprint": dict(group.info.fingerprint)}
        | {"adapters": dict(group.info.adapters), "ranks": [_fields(rank) for rank in group.info.ranks]}
        for group in status.groups
    ]
    routers = [
        _fields(r) | {"median": _fields(r.median), "p95": _fields(r.p95), "model_ids": r.model_ids[:]}
        for r in status.routers
    ]
    pools = {"prefill": _fields(status.prefill), "decode": _fields(status.decode)}
    names = {"adapters": status.adapters[:], "aliases": status.aliases[:]}
    health = {"events": list(map(_fields, status.events)), "problems": status.problems[:]}
    return _fields(status) | pools | names | health | {"groups": groups, "routers": routers}


def rollout_json(rollout: pb.Rollout) -> dict[str, Any]:
    return _fields(rollout)


def record_json(record: pb.RequestRecord) -> dict[str, Any]:
    sampling = MessageToDict(record.sampling, preserving_proto_field_name=True) | {
        "seed": record.sampling.seed
    }
    return _fields(record) | {
        "state": _enum_suffix(pb.RequestState.Name(record.state)),
        "prompt_token_ids": record.prompt_token_ids[:],
        "sampling": sampling,
        "format": MessageToDict(record.format, preserving_proto_field_name=True),
        "choices": [
            {
                "token_ids": c.token_ids[:],
                "logprobs": [_known(score.logprob) for score in c.scores],
                "finish_reason": _FINISH_REASONS.get(c.finish_reason),
            }
            for c in record.choices
        ],
    }


def _known(logprob: float) -> float | None:
    return None if math.isnan(logprob) else logprob


def _fields(message: Message) -> dict[str, Any]:
    return {name: getattr(message, name) for name in message.DESCRIPTOR.fields_by_name}


def _enum_suffix(name: str) -> str:
    return name.rpartition("_")[2].lower()
