"""Rows that give no logits stop after the last write to the cache."""

from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from kvbaton.common.model.files import ModelFiles
from kvbaton.engine.kernels.native.cache import NativeKvCache
from kvbaton.engine.kv.cache_shape import cache_shape
from kvbaton.engine.models.checkpoint import Checkpoint
from kvbaton.engine.models.loader import Loader
from kvbaton.engine.models.runner import ModelRunner
from kvbaton.engine.sharding import Layout, Shard
from kvbaton.engine.step import (
    LOGIT_ADJUSTMENT,
    SAMPLING_PARAMS,
    SampleParams,
    SamplingBatch,
    StateBatch,
    StepInput,
)
from tests.support.backends import NATIVE, batch_of, ints, make_backend

PAGES = 64  # for each sequence


def step_of(chunks, sampled, shape):
    """Each chunk is (first position, rows), of a sequence of its own."""
    pages = np.arange(len(chunks) * PAGES, dtype=np.int32).reshape(-1, PAGES)
    tables = pages[:, : 2 * shape.tables].reshape(len(chunks), -1, 2).tolist()
    batch = batch_of([(*chunk, *own) for chunk, own in zip(chunks, tables, strict=True)], 16)
    batch = replace(batch, tokens=ints(range(5, 5 + len(batch.tokens))))
    if shape.state:
        states = np.ascontiguousarray(pages[:, -shape.state.pages :])
        batch = replace(batch, states=StateBatch(states, states, batch.row_starts[1:] - 1))
    params = np.array([SampleParams(wants_logprob=True)] * len(sampled), SAMPLING_PARAMS)
    return StepInput(batch, SamplingBatch(ints(sampled), params, np.empty(0, LOGIT_ADJUSTMENT)))


def load(model, tp=1, communicator=None):
    files, backend = ModelFiles.open(str(model)), make_backend(NATIVE[0])
    shard = Shard(files.config, Layout(tp))
    decoder = Loader(shard, Checkpoint(files.weights()), backend, torch.float32, communicator).decoder(32)
    shape = cache_shape(shard, 4 * PAGES, 16, torch.float32)

    def new_runner(decoder, **options):
        return ModelRunner(backend, decoder, backend.kv_cache(shape), None, **options)

    return decoder, shape, new_runner


@pytest.mark.parametrize("kind", ["mistral", "gemma4", "qwen3_5_moe", "nemotron_h", "lfm2", "glm_moe_dsa"])
def test_samples_have_the_same_bits_as_when_every_row_is_sampled(tiny, kind):
    decoder, shape, new_runner = load(tiny(kind))
    split, whole = new_runner(decoder, defer=True), new_runner(decoder, defer=True)
    for chunks, sampled in [
        ([(0, 3), (0, 2), (0, 9), (0, 1)], []),
        ([(3, 20), (2, 6), (9, 5), (1, 4)], [20, 21, 22, 30, 30, 33, 34]),
        ([(23, 1), (8, 1), (14, 1), (5, 2)], [0, 1, 2, 4]),
    ]:
        expected = whole.run(step_of(chunks, range(sum(rows for _, rows in chunks)), shape))
        output = split.run(step_of(chunks, sampled, shape))
        assert output.tokens == [expected.tokens[row] for row in sampled]
        assert output.logprobs == [expected.logprobs[row] for row in sampled]


@pytest.mark.parametrize(("kind", "short_layers"), [("mistral", 1), ("gemma4", 3)])
def test_only_sampled_rows_reach_the_feed_forward_after_the_last_kv(tiny, kind, short_layers):
    (decoder, shape, new_runner), rows_seen = load(tiny(kind)), []

    def count_rows(hidden, batch):
        rows_seen.append(len(hidden))
        return hidden

    layers = [replace(layer, feed_forward=count_rows) for layer in decoder.layers]
    new_runner(replace(decoder, layers=layers), compile=False).run(step_of([(0, 9), (0, 7)], [8], shape))
    assert rows_seen == [16] * (len(layers) - short_layers) + [1] * short_layers


def test_a_rank_waits_for_the_others_after_it_stores_its_last_kv(tiny, monkeypatch):
    """Or a hand-off could read a slower rank's blocks too soon."""
    events = []
    communicator = SimpleNamespace(add_to=lambda residual, part: events.append("all-reduce") or residual)
    monkeypatch.setattr(NativeKvCache, "store", lambda *_: events.append("store"))
    decoder, shape, new_runner = load(tiny("mistral"), 2, communicator)
    new_runner(decoder, compile=False).run(step_of([(0, 9)], [], shape))
    assert events[-2:] == ["store", "all-reduce"]
