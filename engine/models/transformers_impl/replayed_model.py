"""Runs small steps from recordings, each of which serves any step of up to its number of rows."""

import numpy as np
import torch
from torch import Tensor

from kvbaton.engine.kernels.native.backend import NativeBackend
from kvbaton.engine.kernels.native.fixed_calls import record_calls
from kvbaton.engine.models.transformers_impl.replay import NotReplayable, NoValuesToPython, Recorder, recorder
from kvbaton.engine.models.transformers_impl.rows import CachedModel, positions_of
from kvbaton.engine.step import ForwardBatch, Ints

SIZES = (1, 4, 16, 32, 64)  # in rows. In a larger step, the model's Python is a small part.


class Recording:
    """torch computes all its rows, and the kernels only the step's. Rows do not affect each other."""

    def __init__(self, model: CachedModel, backend: NativeBackend, size: int) -> None:
        self.size, self._inputs = size, np.zeros((3, size), np.int64)  # tokens, positions and sampled rows
        token = recorder.set(recorded := Recorder(backend))
        try:
            with torch.no_grad(), NoValuesToPython(), recorded:
                tokens, positions, sampled = torch.from_numpy(self._inputs)
                logits = model.forward(tokens, positions, sampled, None)
        finally:
            recorder.reset(token)
        self._logits, self._tensors = recorded.place_of(logits), recorded.steps
        calls = [step for step in recorded.steps if isinstance(step, list)]
        if any(len(call.x) != size for step in calls for call in step):  # as for a matrix for each head
            raise NotReplayable
        if calls[-1][0].out.shape != logits.shape:  # the LM head must come last
            raise NotReplayable
        # Each is an operation, or kernels with whether they have a row for each sample, as the LM head does.
        self._steps = [
            (record_calls(backend.graph_runner, step), step is calls[-1]) if isinstance(step, list) else step
            for step in recorded.steps
        ]

    @torch.inference_mode()
    def logits(self, batch: ForwardBatch, sampled: Ints) -> Tensor:
        counts = rows, samples = len(batch.tokens), len(sampled)
        self._inputs[:2, :rows] = batch.tokens, positions_of(batch)
        self._inputs[2, :samples] = sampled
        for step in self._steps:
            if isinstance(step, tuple):
                step[0](counts[step[1]], batch)
            else:
                step()
        return self._logits[:samples]


def record_steps(model: CachedModel, backend: NativeBackend) -> list[Recording]:
    """Empty unless a replay gives exactly the logits of the model's own code. It overwrites KV block 0."""
    if min(max_rows := backend.graph_runner.max_rows, model.context) < (rows := SIZES[1]):
        return []
    try:
        recordings = [Recording(model, backend, size) for size in SIZES if size <= max_rows]
    except NotReplayable:
        return []
    tokens = sampled = np.arange(rows, dtype=np.int32)
    batch = model.batch_of(tokens, [range(rows)])
    return recordings if recordings[1].logits(batch, sampled).equal(model.logits(batch, sampled)) else []
