"""Converts a step's input to and from its protobuf message."""

import numpy as np

from kvbaton.engine.step import (
    LOGIT_ADJUSTMENT,
    SAMPLING_PARAMS,
    ForwardBatch,
    SamplingBatch,
    StateBatch,
    StepInput,
)
from kvbaton.protos.v1.rank_pb2 import RunStep

_BATCH_ARRAYS = ("tokens", "row_starts", "start_positions", "table_starts", "block_tables", "adapters")
_STATE_ARRAYS = ("state_loads", "state_saves", "state_save_rows")


def pack(step: StepInput) -> RunStep:
    return RunStep(
        **{name: getattr(step.batch, name).tobytes() for name in _BATCH_ARRAYS},
        **{name: each.tobytes() for name, each in zip(_STATE_ARRAYS, step.batch.states or (), strict=False)},
        block_size=step.batch.block_size,
        on_draft_model=step.on_draft_model,
        sample_rows=step.sampling.rows.tobytes(),
        sampling_params=step.sampling.params.tobytes(),
        logit_adjustments=step.sampling.adjustments.tobytes(),
        grammar_masks=step.sampling.masks,
        num_top_logprobs=step.sampling.num_top_logprobs,
        pending_tokens=np.array(step.pending_tokens, np.int32).tobytes(),
    )


def unpack(message: RunStep) -> StepInput:
    arrays = {name: np.frombuffer(getattr(message, name), np.int32) for name in _BATCH_ARRAYS}
    arrays["block_tables"] = arrays["block_tables"].reshape(-1, arrays["table_starts"][-1])
    sampling = SamplingBatch(
        np.frombuffer(message.sample_rows, np.int32).copy(),  # torch needs a writable array
        np.frombuffer(message.sampling_params, SAMPLING_PARAMS),
        np.frombuffer(message.logit_adjustments, LOGIT_ADJUSTMENT),
        tuple(message.grammar_masks),
        message.num_top_logprobs,
    )
    pending = np.frombuffer(message.pending_tokens, np.int32).reshape(-1, 2).tolist()
    loads, saves, save_rows = (np.frombuffer(getattr(message, name), np.int32) for name in _STATE_ARRAYS)
    pages = len(loads) // len(arrays["start_positions"])
    states = StateBatch(loads.reshape(-1, pages), saves.reshape(-1, pages), save_rows) if pages else None
    batch = ForwardBatch(**arrays, block_size=message.block_size, states=states)
    return StepInput(batch, sampling, pending, message.on_draft_model)
