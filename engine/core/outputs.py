"""Divides a step's samples among its chunks. batching.py asked for them in the same order."""

from dataclasses import dataclass

from kvbaton.engine.core.step_builder import Chunk
from kvbaton.engine.step import StepOutput
from kvbaton.protos.v1.types_pb2 import Sampling, Score
from kvbaton.protos.v1.worker_pb2 import SampledToken


@dataclass(frozen=True, slots=True)
class ChunkOutput:
    chunk: Chunk
    prompt_scores: list[Score]  # of the tokens from position `chunk.start + 1`
    tokens: list[SampledToken]  # one for each of `chunk.choices`


def split_output(chunks: list[Chunk], output: StepOutput) -> list[ChunkOutput]:
    samples, outputs = iter(range(len(output.tokens))), []
    for chunk in chunks:
        attempt_id, sampling = chunk.sequence.request.attempt_id, chunk.sequence.request.sampling
        scores = [_score(output, next(samples), sampling) for _ in range(chunk.num_scores)]
        tokens = [
            SampledToken(
                attempt_id=attempt_id,
                choice=choice,
                id=output.tokens[sample],
                score=_score(output, sample, sampling) if sampling.logprobs else None,
            )
            for choice, sample in zip(chunk.choices, samples, strict=False)
        ]
        outputs.append(ChunkOutput(chunk, scores, tokens))
    return outputs


def _score(output: StepOutput, sample: int, sampling: Sampling) -> Score:
    width = len(output.top_ids) // len(output.tokens)
    top = slice(sample * width, sample * width + min(sampling.top_logprobs, width))
    return Score(
        logprob=output.logprobs[sample], top_ids=output.top_ids[top], top_logprobs=output.top_logprobs[top]
    )
