"""Ends a model's reasoning at a budget of tokens, and has it go on to its answer.

The request is resumed with its first tokens and an end tag such as </think>, as if the model had written
that. So the answer follows from the tokens alone, however they were divided into events, and it outlives a
failover.
"""

from collections.abc import AsyncGenerator
from contextlib import aclosing

from kvbaton.common.reasoning_tags import REASONING_TAGS, THINK, ReasoningTags
from kvbaton.gateway.progress import TrackedRequest
from kvbaton.gateway.upstream import RouterClient
from kvbaton.protos.v1.router_pb2 import Event

_SPACES = " \t\r\n"


async def events_within(budget: int, client: RouterClient, request: TrackedRequest) -> AsyncGenerator[Event]:
    """The events of a request that has one choice. The budget counts from its first token."""
    sent = 0  # characters of reasoning
    is_checked, cut, format = False, None, THINK
    async with aclosing(client.raw_events(request)) as events:
        async for event in events:
            format = format or event.reasoning_format
            if not is_checked and (sent or event.reasoning) and len(request.tokens) > budget:
                is_checked = True
                cut = await _cut(client, list(request.tokens), budget, REASONING_TAGS[format])
            # If a tool call has ended the reasoning within the budget, it never gets as long as the cut's.
            if cut and sent + len(event.reasoning) >= len(cut[1]):
                break
            sent += len(event.reasoning)
            is_checked |= bool(event.text)  # harmony may reason after text, which cannot be taken back
            yield event
        else:
            return
    tokens, reasoning = cut
    yield Event(reasoning=reasoning[sent:])
    cached_tokens = request.continue_from(tokens)
    async with aclosing(client.raw_events(request)) as events:
        async for event in events:
            if event.HasField("usage"):
                event.usage.cached_tokens = cached_tokens
            yield event


async def _cut(
    client: RouterClient, tokens: list[int], budget: int, tags: ReasoningTags
) -> tuple[list[int], str] | None:
    """The tokens to go on from and their reasoning, or None if the end tag came within the budget."""
    start, end = [await client.tokenize(tag, add_special_tokens=False) for tag in (tags.start, tags.end)]
    kept = tokens[: max(budget, len(start))]
    if tags.end in (text := await client.detokenize(kept)):
        return None
    reasoning = text.lstrip(_SPACES).removeprefix(tags.start).removesuffix("\N{REPLACEMENT CHARACTER}")
    return kept + end, reasoning.strip(_SPACES)
