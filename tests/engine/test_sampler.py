import random

import numpy as np
import pytest
import torch
from transformers import generation

from kvbaton.engine.core.batching import prepare_input, uniform
from kvbaton.engine.core.step_builder import Chunk
from kvbaton.engine.step import SamplingBatch
from tests.support.backends import DEVICES, INTERPRETED, NATIVE, make_backend
from tests.support.engine import new_sequence

SAMPLES, INTERPRETED_SAMPLES = 500, 25


@pytest.fixture(params=[*NATIVE, "torch", *DEVICES])
def backend(request):
    torch.manual_seed(0)
    return make_backend(request.param)


def sample(backend, logits, prompt=(0,), output=(), samples=None, **options):
    """Samples at evenly spaced quantiles, so that each token's frequency equals its probability."""
    samples = samples or (INTERPRETED_SAMPLES if backend.name == "triton" and INTERPRETED else SAMPLES)
    sequence = new_sequence(prompt, output, max_tokens=100, **options)
    one = prepare_input([Chunk(sequence, 0, len(sequence.tokens), (0,))], 16).sampling
    params = one.params.repeat(samples)
    params["uniform"] = (np.arange(samples) + 0.5) / samples
    rows = np.zeros(samples, np.int32)
    return backend.sample(
        backend.select_rows(backend.upload(logits[None]), rows), SamplingBatch(rows, params, one.adjustments)
    )


def assert_distribution(tokens, scores):
    frequencies = torch.bincount(torch.tensor(tokens), minlength=len(scores)) / len(tokens)
    assert (frequencies.cumsum(0) - scores.softmax(0).cumsum(0)).abs().max() <= 1 / len(tokens)
    assert scores[tokens].isfinite().all()


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"temperature": 0.3},
        {"top_k": 40},
        {"top_k": 2, "temperature": 5.0},
        {"top_p": 0.9},
        {"top_p": 0.0},
        {"min_p": 0.05},
        {"temperature": 1.7, "top_k": 300, "top_p": 0.6, "min_p": 0.2},
    ],
)
def test_filters_give_the_distribution_of_transformers(backend, options):
    logits = torch.randn(1003) * 3
    warpers = {
        "temperature": generation.TemperatureLogitsWarper,
        "top_k": generation.TopKLogitsWarper,
        "top_p": generation.TopPLogitsWarper,
        "min_p": generation.MinPLogitsWarper,
    }
    scores = generation.LogitsProcessorList(warpers[k](options[k]) for k in warpers if k in options)(
        None, logits[None]
    )
    assert_distribution(sample(backend, logits, **options).tokens, scores[0])


def test_penalties_bias_and_bans(backend):
    logits = torch.tensor([2.0, -1.0, 1.5, 0.5, 1.0, 3.0, 0.0])
    options = {"repetition_penalty": 2.0, "presence_penalty": 0.25, "frequency_penalty": 0.5}
    options |= {"logit_bias": {3: 1.0, 4: -0.5}, "min_tokens": 4, "stop_token_ids": (5,), "logprobs": True}
    sampled = sample(backend, logits, prompt=(0, 1), output=(2, 2, 3), **options)
    expected = [2 / 2, -1 * 2, 1.5 / 2 - 0.25 - 2 * 0.5, 0.5 / 2 - 0.25 - 0.5 + 1, 1 - 0.5, -torch.inf, 0]
    assert_distribution(sampled.tokens, torch.tensor(expected))
    torch.testing.assert_close(torch.tensor(sampled.logprobs), logits.log_softmax(0)[sampled.tokens])


@pytest.mark.parametrize("size", [3000, 20_008])
def test_each_sample_of_a_step_has_its_own_params_adjustments_and_mask(backend, size):
    logits, rng = torch.randn(5, size) * 3, random.Random(0)
    options = [{"temperature": 0}, {"top_k": 5}, {"repetition_penalty": 1.5}, {"top_p": 0.3}, {"min_p": 0.1}]
    chunks = []
    for seed, overrides in enumerate(options):
        prompt = rng.sample(range(size), 1500)
        sequence = new_sequence(prompt, n=2, max_tokens=9, seed=seed, logit_bias={seed: 4.0}, **overrides)
        chunks.append(Chunk(sequence, 1499, 1500, (0, 1)))
    for chunk in chunks[:4:3]:
        chunk.sequence.grammar_mask = rng.randbytes(size // 8)
    sampling = prepare_input(chunks, 16).sampling
    expected = make_backend("torch").sample(logits[sampling.rows], sampling)
    assert backend.sample(backend.select_rows(backend.upload(logits), sampling.rows), sampling) == expected
    assert all(sampling.allowed(size)[range(10), expected.tokens])
    ids, gaps = backend.top_logits(backend.upload(logits), np.arange(5, dtype=np.int32))
    assert torch.equal(ids.long(), logits.topk(20).indices)
    torch.testing.assert_close(gaps, logits.topk(20).values - logits.diagonal()[:, None])


@pytest.mark.parametrize(
    "options", [{"temperature": 0}, {"temperature": 1e-300}, {"temperature": 2e-5}, {"top_k": 1}]
)
def test_greedy(backend, options):
    logits = torch.randn(5000)
    assert set(sample(backend, logits, samples=5, **options).tokens) == {int(logits.argmax())}


@pytest.mark.parametrize("value", [torch.nan, torch.inf, -torch.inf, 0.0])
@pytest.mark.parametrize("options", [{}, {"temperature": 0}, {"top_k": 3, "top_p": 0.5, "min_p": 0.1}])
def test_broken_logits_still_give_a_token_of_the_vocabulary(backend, value, options):
    tokens = sample(backend, torch.full((37,), value), samples=8, logprobs=True, **options).tokens
    assert all(0 <= token < 37 for token in tokens)


def test_randomness_is_keyed_by_seed_choice_and_position():
    values = [
        uniform(seed, choice, at) for seed in (-(2**63), 0, 1) for choice in range(10) for at in range(100)
    ]
    assert len(set(values)) == len(values)
    assert np.histogram(values, 10, (0, 1))[0].min() > 250
