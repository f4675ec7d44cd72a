"""Streams that a test interrupts, and what they should have been."""

import itertools
import os
import signal
from contextlib import contextmanager

from kvbaton import Completion
from tests.support.mesh import frozen, wait_until

SAMPLED = {"seed": 7, "top_p": 0.9, "presence_penalty": 0.5, "repetition_penalty": 1.1, "logprobs": True}
LONG = SAMPLED | {"max_tokens": 1200, "ignore_eos": True}
SIGNALS = [signal.SIGKILL, signal.SIGSTOP]


@contextmanager
def signalled(pid, number):
    """Sends it the signal. A process that this stops is continued afterwards."""
    with frozen(pid):
        os.kill(pid, number)
        yield


def start_stream(client, prompt, **options):
    """Returns a stream, and its events up to the first token that a decode group made."""
    stream = client.stream(prompt, **options)
    return stream, list(itertools.islice(stream, options.get("n", 1) + 2))


def busy_group(mesh, role):
    """The group that has blocks in use."""
    return wait_until(
        lambda: next((g for g in mesh.groups(role) if g["kv_blocks_in_use"]), None), f"a busy {role} group"
    )


def assert_undisturbed(mesh, prompt, options, events):
    """Compares the events with a second run, whose salt keeps it from using the first run's cached KV."""
    done, offsets = Completion.of(events), [0] * options.get("n", 1)
    for event in events[1:]:
        assert event.offset == offsets[event.choice]
        offsets[event.choice] += len(event.token_ids)
    expected = mesh.client.generate(prompt, **options | {"cache_salt": done.request_id, "request_id": None})
    for choice in (*done.choices, *expected.choices):  # a call's id comes from its request's
        choice.tool_calls = [(call.name, call.arguments) for call in choice.tool_calls]
    assert done.choices == expected.choices
    assert done.usage.completion_tokens == expected.usage.completion_tokens
