"""Measures perplexity: `python -m tests.benchmarks.quality MODEL WINDOWS FORMAT...`. Not a test.

A format is a --quantization, with `+fp8` for that KV cache. The text is Python's language reference, which
every Python install has, in windows of 512 tokens.
"""

import sys
from pydoc_data.topics import topics

import numpy as np
import torch
from tokenizers import Tokenizer

from kvbaton.common.model.files import ModelFiles
from kvbaton.engine.kv.cache_shape import cache_shape
from kvbaton.engine.models.checkpoint import Checkpoint
from kvbaton.engine.models.loader import Loader
from kvbaton.engine.sharding import Shard
from kvbaton.engine.step import ForwardBatch
from tests.support.backends import FP8, NATIVE, make_backend

WINDOW = 512


def windows_of(files, count):
    ids = Tokenizer.from_file(str(files.folder / "tokenizer.json")).encode("".join(topics.values())).ids
    return [ids[i * len(ids) // count :][:WINDOW] for i in range(count)]


def perplexity(files, windows, format):
    quantization, _, fp8 = format.partition("+")
    c, backend = files.config, make_backend(NATIVE[0], 2, quantization)
    decoder = Loader(Shard(c), Checkpoint(files.weights()), backend, torch.bfloat16).decoder(WINDOW)
    cache = backend.kv_cache(cache_shape(Shard(c), WINDOW // 16, 16, FP8 if fp8 else torch.bfloat16))
    losses = []
    for tokens in windows:
        batch = ForwardBatch(
            *(np.array(a, np.int32) for a in (tokens, [0, WINDOW], [0], [0, 1], [[0]])), WINDOW
        )
        logits = decoder.lm_head(decoder.forward(cache, decoder.embed(batch.tokens), batch))
        losses.append(torch.nn.functional.cross_entropy(logits[:-1], torch.tensor(tokens[1:])))
    return float(torch.stack(losses).mean().exp())


if __name__ == "__main__":
    torch.set_num_threads(1)
    model, count, *formats = sys.argv[1:]
    files = ModelFiles.open(model)
    for format in formats:
        print(f"{format}: {perplexity(files, windows_of(files, int(count)), format):.3f}", flush=True)
