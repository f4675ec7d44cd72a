import logging

import pytest


@pytest.fixture(autouse=True)
def errors():
    """Fails a test in which a service or the event loop logged an error, such as an uncaught exception."""

    class Collector(logging.Handler):
        def emit(self, record):
            logged.append(self.format(record))

    logged, collector = [], Collector(logging.ERROR)
    logging.root.addHandler(collector)
    logging.disable(logging.WARNING)  # every fault logs one, and pytest would keep them all
    yield logged
    logging.disable(logging.NOTSET)
    logging.root.removeHandler(collector)
    assert not logged, logged[0]
