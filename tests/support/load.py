"""Clients that keep a mesh busy while a test does things to it."""

import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager


@contextmanager
def steady_load(request, clients, pause=0):
    """Each client calls `request()` again and again. Yields the results so far; any failure is raised.

    A `pause` after each request leaves the cores time to start the groups that a test waits for.
    """
    results, stop = [], threading.Event()

    def client():
        while not stop.is_set():
            results.append(request())
            stop.wait(pause)

    with ThreadPoolExecutor(clients) as threads:
        running = [threads.submit(client) for _ in range(clients)]
        try:
            yield results
        finally:
            stop.set()
            for each in running:
                each.result()
