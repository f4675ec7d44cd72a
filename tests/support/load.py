"""Clients that keep a mesh busy while a test does things to it."""

import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager


@contextmanager
def steady_load(request, clients):
    """Each client calls `request()` again and again. Yields the results so far; any failure is raised."""
    results, stop = [], threading.Event()

    def client():
        while not stop.is_set():
            results.append(request())

    with ThreadPoolExecutor(clients) as threads:
        running = [threads.submit(client) for _ in range(clients)]
        try:
            yield results
        finally:
            stop.set()
            for each in running:
                each.result()
