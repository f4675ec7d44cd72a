"""What the clients take and give, and its translation to and from the router's messages."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, Self, TypedDict, cast

from google.protobuf.json_format import MessageToDict
from google.protobuf.message import Message

from kvbaton.common.errors import KvbatonError
from kvbaton.protos.v1 import router_pb2 as pb
from kvbaton.protos.v1 import types_pb2

DEFAULT_ADDRESS = "127.0.0.1:50051"

Prompt = str | Sequence[int] | Sequence[Mapping[str, str]]  # text, token ids or chat messages
FinishReason = Literal["stop", "length"]
_REASONS: dict[int, FinishReason] = {
    types_pb2.FINISH_REASON_STOP: "stop",
    types_pb2.FINISH_REASON_LENGTH: "length",
}


class Options(TypedDict, total=False):
    """The fields of `Sampling`, two of `GenerateRequest`, and a deadline. None means the default."""

    model: str | None
    request_id: str | None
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
    ignore_eos: bool | None
    logprobs: bool | None
    cache_salt: str | None
    timeout: float | None  # seconds for the whole request


@dataclass(frozen=True, slots=True)
class Usage:
    prompt_tokens: int
    completion_tokens: int
    cached_tokens: int


@dataclass(frozen=True, slots=True)
class Event:
    """The first event of a stream has no tokens: it says that the request was accepted."""

    request_id: str
    seed: int
    choice: int
    offset: int
    token_ids: list[int]
    text: str
    logprobs: list[float]
    finish_reason: FinishReason | None
    usage: Usage | None  # in the last event
    timings: dict[str, float] | None = None  # there too: seconds in queue, prefill, transfer and decode

    @classmethod
    def of(cls, event: pb.Event, first: pb.Event) -> Self:
        u = event.usage if event.HasField("usage") else None
        return cls(
            request_id=first.request_id,
            seed=first.seed,
            choice=event.choice,
            offset=event.offset,
            token_ids=event.token_ids[:],
            text=event.text,
            logprobs=event.logprobs[:],
            finish_reason=_REASONS.get(event.finish_reason),
            usage=Usage(u.prompt_tokens, u.completion_tokens, u.cached_tokens) if u else None,
            timings=_fields(event.timings) if u and event.HasField("timings") else None,
        )


@dataclass(slots=True)
class Choice:
    text: str = ""
    token_ids: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    finish_reason: FinishReason | None = None


@dataclass(frozen=True, slots=True)
class Completion:
    request_id: str
    seed: int
    choices: list[Choice]
    usage: Usage
    timings: dict[str, float] | None = None

    @property
    def text(self) -> str:
        """The first choice's."""
        return self.choices[0].text

    @classmethod
    def of(cls, events: Iterable[Event]) -> Self:
        """Joins all the events of one request."""
        choices: dict[int, Choice] = {}
        for event in events:
            choice = choices.setdefault(event.choice, Choice())
            choice.text += event.text
            choice.token_ids += event.token_ids
            choice.logprobs += event.logprobs
            choice.finish_reason = event.finish_reason
        return cls(
            event.request_id,
            event.seed,
            [choices[i] for i in sorted(choices)],
            cast(Usage, event.usage),
            event.timings,
        )


def generate_request(prompt: Prompt, options: Options) -> pb.GenerateRequest:
    request = pb.GenerateRequest()
    _merge(request, "prompt", _prompt_field(prompt))
    for name, value in options.items():
        if name not in Options.__annotations__:
            raise KvbatonError(f"There is no option named {name}.", param=name)
        fields = {name: [value] if name == "stop" and isinstance(value, str) else value}
        _merge(request if name in ("model", "request_id") else request.sampling, name, fields)
    return request


def tokenize_request(prompt: str | Sequence[Mapping[str, str]]) -> pb.TokenizeRequest:
    request = pb.TokenizeRequest()
    _merge(request, "prompt", _prompt_field(prompt))
    return request


def detokenize_request(token_ids: Sequence[int]) -> pb.DetokenizeRequest:
    request = pb.DetokenizeRequest()
    _merge(request, "token_ids", {"token_ids": token_ids})
    return request


def status_json(status: pb.StatusResponse) -> dict[str, Any]:
    """As `/status` and `kvbaton status --json` give it."""
    groups = [
        _fields(group.info)
        | _fields(group.load)
        | {
            "role": _enum_word(types_pb2.Role.Name(group.info.role)),
            "state": group.state,
            "problem": group.problem,
        }
        | {"pids": list(group.info.pids), "fingerprint": dict(group.info.fingerprint)}
        | {"ranks": [_fields(rank) for rank in group.info.ranks]}
        for group in status.groups
    ]
    return _fields(status) | {"groups": groups, "routers": [_fields(router) for router in status.routers]}


def record_json(record: pb.RequestRecord) -> dict[str, Any]:
    sampling = MessageToDict(record.sampling, preserving_proto_field_name=True) | {
        "seed": record.sampling.seed
    }
    return _fields(record) | {
        "state": _enum_word(pb.RequestState.Name(record.state)),
        "prompt_token_ids": record.prompt_token_ids[:],
        "sampling": sampling,
        "choices": [
            {
                "token_ids": c.token_ids[:],
                "logprobs": c.logprobs[:],
                "finish_reason": _REASONS.get(c.finish_reason),
            }
            for c in record.choices
        ],
    }


def _prompt_field(prompt: Prompt) -> dict[str, Any]:
    if isinstance(prompt, str):
        return {"text": prompt}
    if len(prompt) and isinstance(prompt[0], Mapping):
        return {
            "chat": {"messages": [dict(message) for message in cast(Sequence[Mapping[str, str]], prompt)]}
        }
    return {"tokens": {"ids": prompt}}


def _merge(message: Message, param: str, fields: dict[str, Any]) -> None:
    """One field at a time, so that a value which protobuf cannot carry is reported by name."""
    try:
        message.MergeFrom(type(message)(**fields))
    except UnicodeError:
        raise KvbatonError(f"{param} has a lone surrogate, which is not text.", param=param) from None
    except (TypeError, ValueError, OverflowError) as error:
        raise KvbatonError(f"{param} is not valid: {str(error)[:200]}", param=param) from None


def _fields(message: Message) -> dict[str, Any]:
    return {name: getattr(message, name) for name in message.DESCRIPTOR.fields_by_name}


def _enum_word(name: str) -> str:
    return name.rpartition("_")[2].lower()
