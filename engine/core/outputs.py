"""Divides a step's samples among its chunks. batching.py asked for them in the same order."""

from dataclasses import dataclass

from kvbaton.common.sampling import finish_reason
from kvbaton.engine.core.step_builder import Chunk
from kvbaton.engine.step import StepOutput
from kvbaton.protos.v1.types_pb2 import Sampling, Score
from kvbaton.protos.v1.worker_pb2 import SampledToken


@dataclass(frozen=True, slots=True)
class ChunkOutput:
    chunk: Chunk
    prompt_scores: list[Score]  # of the tokens from position `chunk.start + 1`
    tokens: list[SampledToken]  # the accepted tokens of its draft, then one for each of `chunk.choices`

    @property
    def num_accepted(self) -> int:
        return len(self.tokens) - len(self.chunk.choices)


def split_output(chunks: list[Chunk], output: StepOutput) -> list[ChunkOutput]:
    """Call it before the sequences get these tokens."""
    first, outputs = 0, []
    for chunk in chunks:
        attempt_id, sampling = chunk.sequence.request.attempt_id, chunk.sequence.request.sampling
        scores = [_score(output, first + i, sampling) for i in range(chunk.num_scores)]
        first += chunk.num_scores
        tokens = [
            SampledToken(
                attempt_id=attempt_id,
                choice=choice,
                id=output.tokens[sample],
                score=_score(output, sample, sampling) if sampling.logprobs else None,
            )
            for sample, choice in enumerate(chunk.choices * (1 + _num_accepted(chunk, output, first)), first)
        ]
        first += len(chunk.choices) + len(chunk.draft.tokens)
        outputs.append(ChunkOutput(chunk, scores, tokens))
    return outputs


def _num_accepted(chunk: Chunk, output: StepOutput, first_sample: int) -> int:
    """A draft token is accepted if the step sampled that very token, and the choice goes on after it."""
    sequence = chunk.sequence
    for index, token in enumerate(chunk.draft.tokens):
        ends = finish_reason(sequence.request.sampling, token, sequence.num_output + index + 1)
        if ends or token != output.tokens[first_sample + index]:
            return index
    return len(chunk.draft.tokens)


def _score(output: StepOutput, sample: int, sampling: Sampling) -> Score:
    width = len(output.top_ids) // len(output.tokens)
    top = slice(sample * width, sample * width + min(sampling.top_logprobs, width))
    return Score(
        logprob=output.logprobs[sample], top_ids=output.top_ids[top], top_logprobs=output.top_logprobs[top]
    )
