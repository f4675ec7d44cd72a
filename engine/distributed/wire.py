"""A step as a message."""

import numpy as np

from kvbaton.engine.step import LOGIT_ADJUSTMENT, SAMPLING_PARAMS, Batch, SamplingBatch, StepInput
from kvbaton.protos.v1.rank_pb2 import RunStep

_BATCH = ("tokens", "row_starts", "positions", "table_starts", "tables")


def pack(step: StepInput) -> RunStep:
    return RunStep(
        **{name: getattr(step.batch, name).tobytes() for name in _BATCH},
        block_size=step.batch.block_size,
        draw_rows=step.draws.rows.tobytes(),
        draw_settings=step.draws.settings.tobytes(),
        draw_edits=step.draws.edits.tobytes(),
        draw_masks=step.draws.masks,
        draw_top=step.draws.top,
    )


def unpack(message: RunStep) -> StepInput:
    arrays = {name: np.frombuffer(getattr(message, name), np.int32) for name in _BATCH}
    draws = SamplingBatch(
        np.frombuffer(message.draw_rows, np.int32).copy(),  # torch wants it writable
        np.frombuffer(message.draw_settings, SAMPLING_PARAMS),
        np.frombuffer(message.draw_edits, LOGIT_ADJUSTMENT),
        tuple(message.draw_masks),
        message.draw_top,
    )
    return StepInput(Batch(**arrays, block_size=message.block_size), draws)
