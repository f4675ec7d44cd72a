"""What prefixes from peers and from the disk gain: `python -m tests.benchmarks.prefixes NAME MODEL`."""

import os
import signal
import sys
import time
from pathlib import Path
from tempfile import TemporaryDirectory

import psutil

from kvbaton import Completion
from kvbaton.bench.client import random_prompt
from kvbaton.bench.trace import read_trace
from kvbaton.common.block_hash import extend_hashes, reusable_blocks
from tests.benchmarks.faults import report
from tests.support.engine import ONE_PART
from tests.support.mesh import Mesh, alive, run, wait_until

FLAGS = ["--kv-blocks", 1024, "--draft-tokens", 0]


def timed(mesh, prompt, **options):
    """The completion, and the seconds to its first token."""
    started, stream = time.perf_counter(), mesh.client.stream(prompt, ignore_eos=True, top_k=40, **options)
    events = [next(stream), next(stream)]  # the first has no token
    seconds = time.perf_counter() - started
    return Completion.of([*events, *stream]), seconds


def bench(*arguments):
    done = run("bench", *arguments, timeout=3000)
    print(done.stderr if done.returncode else done.stdout, file=sys.stderr)


def turns(model, *layouts):
    """`kvbaton bench turns` on each layout, such as 2+2."""
    for layout in layouts or ["1+1", "0+1", "2+2"]:
        prefill, decode = layout.split("+")
        with Mesh(model, *FLAGS, "--prefill", prefill, "--decode", decode) as mesh:
            bench("turns", "--url", mesh.http, "--label", layout)


def long_prefix(model):
    """A prompt of 4,001 tokens: computed, from a peer, and from the disk after a restart."""
    prompt, seconds = random_prompt(4001), {}

    def ask(mesh, source):
        done, seconds[f"{source}_s"] = timed(mesh, prompt, max_tokens=16, seed=1)
        assert mesh.group("prefill").get(f"{source}_hit_tokens", 4000) == 4000
        return done.choices

    with TemporaryDirectory() as folder:
        with Mesh(model, *FLAGS, "--remote-prefill", "always", "--kv-disk", folder) as mesh:
            computed = ask(mesh, "computed")
            os.kill(pid := mesh.group("prefill")["pids"][0], signal.SIGKILL)
            wait_until(lambda: not alive(pid), "the group to die")
            mesh.wait_until_whole(2)
            assert ask(mesh, "peer") == computed
        for path in Path(folder).glob("*/*"):  # out of the page cache
            with path.open() as file:
                os.fsync(file)
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        with Mesh(model, *FLAGS, "--remote-prefill", "always", "--kv-disk", folder) as mesh:
            assert ask(mesh, "disk") == computed
    report("first token", **seconds)


def trace(model, path, requests, stretch, *flags):
    """The two pools together hold a tenth of the trace's distinct blocks, and the disk holds all."""
    blocks, hits, arrivals = set(), 0, read_trace(Path(path), int(requests))
    for arrival in arrivals:
        hashes = extend_hashes([], arrival.prompt, 16)
        hits += 16 * reusable_blocks(ONE_PART, hashes, blocks, len(arrival.prompt), 16)
        blocks.update(hashes)
    share = 100 * hits / sum(len(arrival.prompt) for arrival in arrivals)
    report("an endless cache", cached_percent=share, blocks=len(blocks))
    flags = [*flags, "--kv-blocks", len(blocks) // 20, "--kv-disk-size", "100GiB"]
    with TemporaryDirectory() as folder, Mesh(model, *flags, "--kv-disk", folder) as mesh:
        bench("trace", "--url", mesh.http, "--trace", path, "--requests", requests, "--stretch", stretch)


def disk_cost(model, rounds=3):
    """The CPU time of all a mesh's processes for the `batch` workload, with and without a disk, in turns."""

    def cpu_seconds(mesh):
        return sum(sum(psutil.Process(pid).cpu_times()[:2]) for pid in mesh.descendants())

    with (
        TemporaryDirectory() as folder,
        Mesh(model, *FLAGS) as plain,
        Mesh(model, *FLAGS, "--kv-disk", folder) as with_disk,
    ):
        for _ in range(int(rounds)):
            spent = {}
            for name, mesh in {"without_s": plain, "with_s": with_disk}.items():
                before = cpu_seconds(mesh)
                run("bench", "batch", "--repeats", 1, "--url", mesh.http, timeout=900).check_returncode()
                spent[name] = cpu_seconds(mesh) - before
            report("CPU time", **spent)


if __name__ == "__main__":
    {each.__name__: each for each in (turns, long_prefix, trace, disk_cost)}[sys.argv[1]](*sys.argv[2:])
