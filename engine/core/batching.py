"""Turns the scheduler's chunks into a step. Everything that sampling needs is derived here from a
sequence's tokens, so a runner keeps no state but KV and any group can continue any sequence.
"""

import struct
from hashlib import blake2b
from itertools import accumulate, chain, pairwise

import numpy as np
from numpy.typing import NDArray

from kvbaton.engine.core.sequence import Sequence
from kvbaton.engine.core.step_builder import Chunk
from kvbaton.engine.step import LOGIT_ADJUSTMENT, SAMPLING_PARAMS, Batch, SamplingBatch, StepInput

GREEDY_BELOW = 1e-5
IRRESISTIBLE = 1e35  # added to a logit
_NO_EDITS = np.empty(0, LOGIT_ADJUSTMENT)


def prepare_input(chunks: list[Chunk], block_size: int) -> StepInput:
    row_starts = [0, *accumulate(chunk.stop - chunk.start for chunk in chunks)]
    batch = Batch(
        tokens=np.fromiter(
            chain.from_iterable(c.sequence.tokens[c.start : c.stop] for c in chunks), np.int32
        ),
        row_starts=np.array(row_starts, np.int32),
        positions=np.array([chunk.start for chunk in chunks], np.int32),
        table_starts=np.array([0, *accumulate(len(chunk.sequence.blocks) for chunk in chunks)], np.int32),
        tables=np.fromiter(chain.from_iterable(chunk.sequence.blocks for chunk in chunks), np.int32),
        block_size=block_size,
    )
    return StepInput(batch, _draws(chunks, row_starts))


def uniform(seed: int, choice: int, position: int) -> float:
    """A number in [0, 1) that depends on these three and on nothing else."""
    digest = blake2b(struct.pack("<qqq", seed, choice, position), digest_size=8).digest()
    return (int.from_bytes(digest, "little") >> 11) / 2**53


def _draws(chunks: list[Chunk], row_starts: list[int]) -> SamplingBatch:
    """For each chunk its scores, then its choices."""
    rows: list[int] = []
    settings: list[tuple[float, ...]] = []
    masks: list[bytes] = []
    edits, first_edit, top = [], 0, 0
    for chunk, (first_row, end) in zip(chunks, pairwise(row_starts), strict=True):
        sequence, s = chunk.sequence, chunk.sequence.request.sampling
        if chunk.num_scores:  # a greedy draw that is bound to give the prompt's next token
            rows += range(first_row, first_row + chunk.num_scores)
            settings += [(0, 1, 0, 0, 0, True, first_edit + i, 1, -1) for i in range(chunk.num_scores)]
            following = sequence.tokens[chunk.start + 1 : chunk.start + 1 + chunk.num_scores]
            edits.append(np.array([(token, 1, IRRESISTIBLE) for token in following], LOGIT_ADJUSTMENT))
            first_edit, top = first_edit + chunk.num_scores, max(top, s.top_logprobs)
        if not chunk.choices:
            continue
        own_edits, mask, top = (
            _edits(sequence),
            len(masks) if sequence.grammar_mask else -1,
            max(top, s.top_logprobs),
        )
        temperature = 0 if s.temperature < GREEDY_BELOW or s.top_k == 1 else s.temperature
        for choice in chunk.choices:
            rows.append(end - 1)
            u = uniform(s.seed, choice, chunk.stop)
            settings.append(
                (temperature, s.top_p, s.min_p, u, s.top_k, s.logprobs, first_edit, len(own_edits), mask)
            )
        if sequence.grammar_mask:
            masks.append(sequence.grammar_mask)
        if len(own_edits):
            edits.append(own_edits)
            first_edit += len(own_edits)
    all_edits = np.concatenate(edits) if edits else _NO_EDITS
    return SamplingBatch(
        np.array(rows, np.int32), np.array(settings, SAMPLING_PARAMS), all_edits, tuple(masks), top
    )


def _edits(sequence: Sequence) -> NDArray[np.void]:
    """Penalties, biases and bans, as one edit for each token that they touch."""
    s, prompt = sequence.request.sampling, sequence.request.prompt
    repeated = sequence.tokens if s.repetition_penalty != 1 else []
    counted = sequence.tokens[len(prompt) :] if s.presence_penalty or s.frequency_penalty else []
    banned = s.stop_token_ids if sequence.num_output < s.min_tokens else ()
    parts = (repeated, counted, biases := s.logit_bias, banned)
    if not any(parts):
        return _NO_EDITS
    tokens, places = np.unique(np.fromiter(chain(*parts), np.int32), return_inverse=True)
    at_repeated, at_counted, at_biased, at_banned = np.split(places, np.cumsum([len(p) for p in parts[:-1]]))
    counts = np.bincount(at_counted, minlength=len(tokens))
    edits = np.empty(len(tokens), LOGIT_ADJUSTMENT)
    edits["token"] = tokens
    edits["penalty"] = 1
    edits["penalty"][at_repeated] = s.repetition_penalty
    edits["offset"] = -s.frequency_penalty * counts - s.presence_penalty * (counts > 0)
    edits["offset"][at_biased] += [biases[token] for token in biases]
    edits["offset"][at_banned] = -np.inf
    return edits
