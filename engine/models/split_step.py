"""Runs a step whose rows are not all sampled. The others stop after the last write to the cache."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import numpy as np
from torch import Tensor

from kvbaton.engine.kernels.interface import Backend, ForwardFn, KvCache
from kvbaton.engine.models.decoder import Decoder
from kvbaton.engine.step import ForwardBatch, Ints


class SplitStep:
    """For the last pipeline stage, on a `StoringCache`."""

    def __init__(
        self, backend: Backend, decoder: Decoder, cache: KvCache, compile: Callable[[ForwardFn], ForwardFn]
    ) -> None:
        def last_columns(both: Tensor) -> Tensor:
            width = both.shape[1]
            return backend.join_columns("sampled hidden", (both, range(width - decoder.hidden_size, width)))

        self._backend, (storing, rest) = backend, decoder.split()
        self._storing = compile(partial(replace(decoder, layers=storing).forward, cache))
        self._rest = compile(partial(replace(decoder, layers=rest, first_hidden=last_columns).forward, cache))

    def run(self, inputs: Tensor, batch: ForwardBatch, sampled: Ints) -> Tensor | None:
        """The last hidden state of each of the `sampled` rows, if there are any."""
        backend, hidden = self._backend, self._storing(inputs, batch)
        if not len(sampled):
            return None
        # The later layers may read the stage's input too, so each row has that and then its hidden state.
        both = backend.join_columns("both", *((x, range(x.shape[1])) for x in (inputs, hidden)))
        rest, rows = batch.from_rows_on(sampled.tolist())
        hidden = self._rest(backend.select_rows(both, np.array(rows, np.int32)), rest)
        places = {row: place for place, row in enumerate(rows)}
        return backend.select_rows(hidden, np.array([places[row] for row in sampled.tolist()], np.int32))
