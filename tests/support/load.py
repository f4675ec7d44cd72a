"""Clients that keep a mesh busy while a test does things to it."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager


@contextmanager
def steady_load(request, clients, rest=0):
    """Each client calls `request()` again and again. Yields the results so far; any failure is raised.

    After each request a client waits for `rest` times as long as it took. However busy the cores are, that
    leaves them time to start the groups that a test waits for.
    """
    results, stop = [], threading.Event()

    def client():
        while not stop.is_set():
            started = time.monotonic()
            results.append(request())
            stop.wait(rest * (time.monotonic() - started))

    with ThreadPoolExecutor(clients) as threads:
        running = [threads.submit(client) for _ in range(clients)]
        try:
            yield results
        finally:
            stop.set()
            for each in running:
                each.result()
