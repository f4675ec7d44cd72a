"""Turns the scheduler's chunks into the input of a step.

Everything that sampling needs is derived here from a sequence's tokens. So a model runner keeps no state but
the KV cache and the last step's tokens, and any group can continue any sequence.
"""

import struct
from hashlib import blake2b
from itertools import accumulate, chain, pairwise

import numpy as np
from numpy.typing import NDArray

from kvbaton.engine.core.sequence import Sequence
from kvbaton.engine.core.step_builder import Chunk
from kvbaton.engine.step import (
    LOGIT_ADJUSTMENT,
    NO_ADAPTERS,
    SAMPLING_PARAMS,
    ForwardBatch,
    Ints,
    SampleParams,
    SamplingBatch,
    StateBatch,
    StepInput,
)
from kvbaton.protos.v1.types_pb2 import Sampling

MIN_TEMPERATURE = 1e-5  # a lower temperature means greedy sampling
FORCE_TOKEN_BIAS = 1e35  # added to a token's logit, so that greedy sampling must pick that token
_NO_ADJUSTMENTS = np.empty(0, LOGIT_ADJUSTMENT)


def prepare_input(chunks: list[Chunk], block_size: int) -> StepInput:
    ids = [chunk.sequence.request.adapter_id for chunk in chunks]
    batch = _forward_batch(chunks, block_size, np.array(ids, np.int32) if any(ids) else NO_ADAPTERS)
    row_starts = batch.row_starts.tolist()
    pending = [
        (row, c.pending_sample)
        for row, c in zip(row_starts, chunks, strict=False)
        if c.pending_sample is not None
    ]
    return StepInput(batch, _sampling_batch(chunks, row_starts), pending)


def prepare_draft_input(chunks: list[Chunk], block_size: int) -> StepInput:
    """A pass of the draft model. It samples with the model's own random numbers, so that they often agree.

    It has no penalties, biases or masks, since its vocabulary may be padded to another size.
    """
    batch = _forward_batch(chunks, block_size, NO_ADAPTERS)
    params = [
        _draw(chunk.sequence.request.sampling, choice, chunk.stop, wants_logprob=True)
        for chunk in chunks
        for choice in chunk.choices
    ]
    rows = batch.row_starts[1:][[bool(chunk.choices) for chunk in chunks]] - 1
    sampling = SamplingBatch(rows, np.array(params, SAMPLING_PARAMS), _NO_ADJUSTMENTS)
    return StepInput(batch, sampling, on_draft_model=True)


def uniform(seed: int, choice: int, position: int) -> float:
    """A random number in [0, 1) that depends only on these arguments, so any group computes the same."""
    digest = blake2b(struct.pack("<qqq", seed, choice, position), digest_size=8).digest()
    return (int.from_bytes(digest, "little") >> 11) / 2**53


def _forward_batch(chunks: list[Chunk], block_size: int, adapters: Ints) -> ForwardBatch:
    # A pending token is past the end of its sequence's tokens. The runner fills it in.
    tokens = ([*c.sequence.tokens[c.start : c.stop], *c.draft.tokens] or [0] for c in chunks)
    tables = [chunk.sequence.tables.pages for chunk in chunks]
    row_starts = [0, *accumulate(chunk.stop - chunk.start for chunk in chunks)]
    return ForwardBatch(
        tokens=np.fromiter(chain.from_iterable(tokens), np.int32),
        row_starts=np.array(row_starts, np.int32),
        start_positions=np.array([chunk.start for chunk in chunks], np.int32),
        table_starts=np.array([0, *accumulate(each.shape[1] for each in tables)], np.int32),
        block_tables=np.concatenate(tables, 1),
        block_size=block_size,
        adapters=adapters,
        states=_state_batch(chunks, row_starts) if chunks[0].state else None,
    )


def _state_batch(chunks: list[Chunk], row_starts: list[int]) -> StateBatch:
    loads, saves, save_rows = [], [], []
    for chunk, first_row in zip(chunks, row_starts, strict=False):
        assert chunk.state
        loads.append(chunk.state.load)
        for position, block in chunk.state.saves:
            saves.append(block)
            save_rows.append(first_row + position - chunk.start - 1)
    saved = np.array(saves, np.int32).reshape(-1, len(loads[0]))
    return StateBatch(np.array(loads, np.int32), saved, np.array(save_rows, np.int32))


def _draw(
    s: Sampling,
    choice: int,
    position: int,
    wants_logprob: bool,
    first_adjustment: int = 0,
    num_adjustments: int = 0,
    mask_index: int = -1,
) -> SampleParams:
    temperature = 0 if s.temperature < MIN_TEMPERATURE or s.top_k == 1 else s.temperature
    number = uniform(s.seed, choice, position)
    return SampleParams(
        temperature,
        s.top_p,
        s.min_p,
        number,
        s.top_k,
        wants_logprob,
        first_adjustment,
        num_adjustments,
        mask_index,
    )


def _sampling_batch(chunks: list[Chunk], row_starts: list[int]) -> SamplingBatch:
    """For each chunk, first a sample for each prompt logprob, then one for each choice.

    A chunk with a draft has one choice, and a sample for each of its rows.
    """
    rows: list[int] = []
    params: list[SampleParams] = []
    masks: list[bytes] = []
    adjustments, offset, num_top = [], 0, 0
    for chunk, (first_row, end) in zip(chunks, pairwise(row_starts), strict=True):
        sequence, s = chunk.sequence, chunk.sequence.request.sampling
        if chunk.num_scores:  # a prompt logprob is a greedy sample forced to the prompt's next token
            rows += range(first_row, first_row + chunk.num_scores)
            params += [
                SampleParams(wants_logprob=True, first_adjustment=offset + i, num_adjustments=1)
                for i in range(chunk.num_scores)
            ]
            next_tokens = sequence.tokens[chunk.start + 1 : chunk.start + 1 + chunk.num_scores]
            adjustments.append(
                np.array([(token, 1, FORCE_TOKEN_BIAS) for token in next_tokens], LOGIT_ADJUSTMENT)
            )
            offset, num_top = offset + chunk.num_scores, max(num_top, s.top_logprobs)
        if not chunk.choices:
            continue
        num_top, draft = max(num_top, s.top_logprobs), chunk.draft
        for num_drafted in range(len(draft.tokens) + 1):
            rows_after = len(draft.tokens) - num_drafted
            position = chunk.stop - rows_after
            for_row = _logit_adjustments(sequence, draft.tokens[:num_drafted], position)
            mask = (sequence.grammar_mask, *draft.grammar_masks[:num_drafted])[-1]
            for choice in chunk.choices:
                rows.append(end - 1 - rows_after)
                params.append(
                    _draw(s, choice, position, s.logprobs, offset, len(for_row), len(masks) if mask else -1)
                )
            if mask:
                masks.append(mask)
            if len(for_row):
                adjustments.append(for_row)
                offset += len(for_row)
    all_adjustments = np.concatenate(adjustments) if adjustments else _NO_ADJUSTMENTS
    return SamplingBatch(
        np.array(rows, np.int32), np.array(params, SAMPLING_PARAMS), all_adjustments, tuple(masks), num_top
    )


def _logit_adjustments(sequence: Sequence, drafted: tuple[int, ...], position: int) -> NDArray[np.void]:
    """Penalties, logit biases and banned stop tokens, merged into one adjustment for each token id."""
    s, prompt = sequence.request.sampling, sequence.request.prompt
    repeated = [*sequence.tokens, *drafted] if s.repetition_penalty != 1 else []
    counted = [*sequence.tokens[len(prompt) :], *drafted] if s.presence_penalty or s.frequency_penalty else []
    banned = s.stop_token_ids if position - len(prompt) < s.min_tokens else ()
    parts = (repeated, counted, biases := s.logit_bias, banned)
    if not any(parts):
        return _NO_ADJUSTMENTS
    tokens, indices = np.unique(np.fromiter(chain(*parts), np.int32), return_inverse=True)
    at_repeated, at_counted, at_biased, at_banned = np.split(indices, np.cumsum([len(p) for p in parts[:-1]]))
    counts = np.bincount(at_counted, minlength=len(tokens))
    adjustments = np.empty(len(tokens), LOGIT_ADJUSTMENT)
    adjustments["token"] = tokens
    adjustments["penalty"] = 1
    adjustments["penalty"][at_repeated] = s.repetition_penalty
    adjustments["offset"] = -s.frequency_penalty * counts - s.presence_penalty * (counts > 0)
    adjustments["offset"][at_biased] += [biases[token] for token in biases]
    adjustments["offset"][at_banned] = -np.inf
    return adjustments
