"""Turns the scheduler's chunks into the input of a step.

Everything that sampling needs is derived here from a sequence's tokens. So a model runner keeps no state but
the KV cache, and any group can continue any sequence.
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
    SAMPLING_PARAMS,
    ForwardBatch,
    SampleParams,
    SamplingBatch,
    StepInput,
)

MIN_TEMPERATURE = 1e-5  # a lower temperature means greedy sampling
FORCE_TOKEN_BIAS = 1e35  # added to a token's logit, so that greedy sampling must pick that token
_NO_ADJUSTMENTS = np.empty(0, LOGIT_ADJUSTMENT)


def prepare_input(chunks: list[Chunk], block_size: int, urgent: bool = False) -> StepInput:
    row_starts = [0, *accumulate(chunk.stop - chunk.start for chunk in chunks)]
    batch = ForwardBatch(
        # A pending token is past the end of its sequence's tokens. The runner fills it in.
        tokens=np.fromiter(
            chain.from_iterable(c.sequence.tokens[c.start : c.stop] or [0] for c in chunks), np.int32
        ),
        row_starts=np.array(row_starts, np.int32),
        start_positions=np.array([chunk.start for chunk in chunks], np.int32),
        table_starts=np.array([0, *accumulate(len(chunk.sequence.blocks) for chunk in chunks)], np.int32),
        block_tables=np.fromiter(chain.from_iterable(chunk.sequence.blocks for chunk in chunks), np.int32),
        block_size=block_size,
        urgent=urgent,
    )
    pending = [
        (row, c.pending_sample)
        for row, c in zip(row_starts, chunks, strict=False)
        if c.pending_sample is not None
    ]
    return StepInput(batch, _sampling_batch(chunks, row_starts), pending)


def uniform(seed: int, choice: int, position: int) -> float:
    """A random number in [0, 1) that depends only on these arguments, so any group computes the same."""
    digest = blake2b(struct.pack("<qqq", seed, choice, position), digest_size=8).digest()
    return (int.from_bytes(digest, "little") >> 11) / 2**53


def _sampling_batch(chunks: list[Chunk], row_starts: list[int]) -> SamplingBatch:
    """For each chunk, first a sample for each prompt logprob, then one for each choice."""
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
        for_sequence = _logit_adjustments(sequence, chunk.stop)
        mask = len(masks) if sequence.grammar_mask else -1
        num_top = max(num_top, s.top_logprobs)
        temperature = 0 if s.temperature < MIN_TEMPERATURE or s.top_k == 1 else s.temperature
        for choice in chunk.choices:
            rows.append(end - 1)
            params.append(
                SampleParams(
                    temperature=temperature,
                    top_p=s.top_p,
                    min_p=s.min_p,
                    uniform=uniform(s.seed, choice, chunk.stop),
                    top_k=s.top_k,
                    wants_logprob=s.logprobs,
                    first_adjustment=offset,
                    num_adjustments=len(for_sequence),
                    mask_index=mask,
                )
            )
        if sequence.grammar_mask:
            masks.append(sequence.grammar_mask)
        if len(for_sequence):
            adjustments.append(for_sequence)
            offset += len(for_sequence)
    all_adjustments = np.concatenate(adjustments) if adjustments else _NO_ADJUSTMENTS
    return SamplingBatch(
        np.array(rows, np.int32), np.array(params, SAMPLING_PARAMS), all_adjustments, tuple(masks), num_top
    )


def _logit_adjustments(sequence: Sequence, position: int) -> NDArray[np.void]:
    """Penalties, logit biases and banned stop tokens, merged into one adjustment for each token id."""
    s, prompt = sequence.request.sampling, sequence.request.prompt
    repeated = sequence.tokens if s.repetition_penalty != 1 else []
    counted = sequence.tokens[len(prompt) :] if s.presence_penalty or s.frequency_penalty else []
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
