"""What pulling cached prefixes gains: `python -m tests.benchmarks.prefixes NAME MODEL`."""

import os
import signal
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from statistics import median

from kvbaton import Completion
from kvbaton.bench.client import random_prompt
from tests.benchmarks.faults import report
from tests.support.mesh import Mesh, alive, wait_until

FLAGS = ["--kv-blocks", 1024, "--draft-tokens", 0]


def timed(mesh, prompt, **options):
    """The completion, and the seconds to its first token."""
    started, stream = time.perf_counter(), mesh.client.stream(prompt, ignore_eos=True, top_k=40, **options)
    events = [next(stream), next(stream)]  # the first has no token
    seconds = time.perf_counter() - started
    return Completion.of([*events, *stream]), seconds


def turns(model):
    """Eight conversations at once. Each of six turns resends the history, adds 100 tokens and gets 150."""

    def converse(mesh):
        history, later_turns = [], []
        for _ in range(6):
            done, seconds = timed(mesh, prompt := history + random_prompt(100), max_tokens=150)
            later_turns += [(len(history), done.usage.cached_tokens, seconds)] * bool(history)
            history = prompt + done.choices[0].token_ids
        return later_turns

    for prefill, decode in [(1, 1), (0, 1), (2, 2)]:
        with (
            Mesh(model, *FLAGS, "--prefill", prefill, "--decode", decode) as mesh,
            ThreadPoolExecutor(8) as pool,
        ):
            started = time.perf_counter()
            resent, cached, seconds = zip(
                *(t for each in pool.map(converse, [mesh] * 8) for t in each), strict=True
            )
            report(
                f"{prefill} + {decode}",
                cached_percent=100 * sum(cached) / sum(resent),
                median_first_token_s=median(seconds),
                all_s=time.perf_counter() - started,
            )


def long_prefix(model):
    """A prompt of 4,001 tokens, computed; and again once only the decode group has it."""
    with Mesh(model, *FLAGS, "--remote-prefill", "always") as mesh:
        computed, computed_s = timed(mesh, prompt := random_prompt(4001), max_tokens=16, seed=1)
        os.kill(pid := mesh.group("prefill")["pids"][0], signal.SIGKILL)
        wait_until(lambda: not alive(pid), "the group to die")
        mesh.wait_until_whole(2)
        pulled, pulled_s = timed(mesh, prompt, max_tokens=16, seed=1)
        assert (pulled.choices, pulled.usage.cached_tokens) == (computed.choices, 4000)
        report("first token", computed_s=computed_s, pulled_s=pulled_s)


if __name__ == "__main__":
    {each.__name__: each for each in (turns, long_prefix)}[sys.argv[1]](sys.argv[2])
