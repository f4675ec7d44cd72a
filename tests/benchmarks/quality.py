"""Measures what int8 costs in perplexity: `python -m tests.benchmarks.quality MODEL...`. Not a test.

The text is Python's language reference, which every Python install has.
"""

import sys
from pydoc_data.topics import topics

import numpy as np
import torch
from tokenizers import Tokenizer

from kvbaton.common.model_files import ModelFiles
from kvbaton.engine.devices.core_table import UNPINNED, RankCores
from kvbaton.engine.kernels.interface import CacheShape
from kvbaton.engine.kernels.native.backend import NativeBackend
from kvbaton.engine.models.checkpoint import Checkpoint
from kvbaton.engine.models.loader import Loader
from kvbaton.engine.sharding import Shard
from kvbaton.engine.step import ForwardBatch
from tests.support.backends import NATIVE

WINDOW, WINDOWS = 512, 24


def perplexity(files, windows, int8):
    c, backend = files.config, NativeBackend(NATIVE[0], RankCores.unshared([UNPINNED] * 2), WINDOW, int8)
    decoder = Loader(Shard(c), Checkpoint(files.weights()), backend, torch.bfloat16).decoder(WINDOW)
    cache = backend.kv_cache(CacheShape(c.layers, c.kv_heads, c.head_size, WINDOW, torch.bfloat16))
    losses = []
    for tokens in windows:
        batch = ForwardBatch(
            *(np.array(a, np.int32) for a in (tokens, [0, WINDOW], [0], [0, 1], [0])), WINDOW
        )
        logits = decoder.lm_head(decoder.forward(cache, decoder.embed(batch.tokens), batch))
        losses.append(torch.nn.functional.cross_entropy(logits[:-1], torch.tensor(tokens[1:])))
    return float(torch.stack(losses).mean().exp())


if __name__ == "__main__":
    torch.set_num_threads(1)
    for model in sys.argv[1:]:
        files = ModelFiles.open(model)
        ids = Tokenizer.from_file(str(files.folder / "tokenizer.json")).encode("".join(topics.values())).ids
        windows = [ids[i * len(ids) // WINDOWS :][:WINDOW] for i in range(WINDOWS)]
        plain, quantized = (perplexity(files, windows, int8) for int8 in (False, True))
        print(f"{model}: bfloat16 {plain:.3f}, int8 {quantized:.3f} ({quantized / plain - 1:+.2%})")
