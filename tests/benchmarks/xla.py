"""A step's time on XLA against the size of the KV pool: `.venv-xla/bin/python -m tests.benchmarks.xla`."""

import os
import time
from statistics import median

from tests.support.backends import OfflineEngine
from tests.support.tiny import REAL_MODEL

if __name__ == "__main__":
    os.environ.update(TPU_SKIP_MDS_QUERY="1", PJRT_DEVICE="CPU")
    for blocks in (64, 640, 6400):
        engine, seconds = OfflineEngine(REAL_MODEL, "xla", blocks=blocks), []

        def timed(step, run=engine.runner.run, seconds=seconds):
            started = time.perf_counter()
            sampled = run(step)
            seconds.append(time.perf_counter() - started)
            return sampled

        engine.runner.run = timed
        engine.generate((range(8), {"max_tokens": 30}))
        print(f"{16 * blocks:,} tokens of pool: {1000 * median(seconds):.0f} ms a step")
