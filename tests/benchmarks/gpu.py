"""Checks and times the CUDA back end at Llama 3 8B's shape: `python -m tests.benchmarks.gpu`.

The weights are random, so it needs no network, and it starts no service. It needs a GPU with
80 GB. `--tiny` takes a small shape, which also runs in Triton's interpreter.
"""

import sys
import time
from statistics import median
from types import SimpleNamespace

import torch
import transformers

from kvbaton.common.model_config import parse_config
from kvbaton.engine.core.batching import prepare_input
from kvbaton.engine.core.step_builder import Chunk
from kvbaton.engine.kernels.interface import CacheShape, StepLimits
from kvbaton.engine.models.loader import Loader
from kvbaton.engine.models.runner import ModelRunner
from kvbaton.engine.sharding import Shard
from tests.support.backends import ints, make_backend
from tests.support.engine import new_sequence

NAMES = "vocab_size hidden_size intermediate_size num_hidden_layers num_attention_heads num_key_value_heads"
LLAMA_8B = SimpleNamespace(sizes=(128256, 4096, 14336, 32, 32, 8), prompt=2048, tokens=32, sequences=32)
TINY = SimpleNamespace(sizes=(259, 64, 96, 2, 4, 2), prompt=32, tokens=6, sequences=2)


class CheckpointInMemory(dict):
    def read(self, name, shape, dtype, *part, **_):
        return self[name].to("cpu", dtype)


@torch.no_grad()
def measure(workload):
    """Raises if our logprobs' error against float32 is over twice that of transformers in bfloat16."""
    context = workload.prompt + 16 * -(-workload.tokens // 16)
    backend = make_backend("triton", limits=StepLimits(workload.prompt, 128, workload.sequences, context))
    device, sizes = backend.device.device, dict(zip(NAMES.split(), workload.sizes, strict=True))
    raw = transformers.LlamaConfig(**sizes, max_position_embeddings=context)
    torch.manual_seed(0)
    with device:
        model = transformers.AutoModelForCausalLM.from_config(raw, dtype=torch.bfloat16)

    def seconds(work, repeats=3):
        def once():
            started = time.perf_counter()
            work()
            backend.wait()
            return time.perf_counter() - started

        return median([once() for _ in range(repeats + 1)][1:])

    weights, c = model.state_dict(), parse_config(raw.to_dict())
    decoder = Loader(Shard(c), CheckpointInMemory(weights), backend, torch.bfloat16).decoder(context)
    shape = CacheShape(
        c.layers,
        c.kv_heads,
        c.head_size,
        workload.sequences * context,
        torch.bfloat16,
        16,
        Shard(c).queries_per_kv,
    )
    cache = backend.kv_cache(shape)
    runner = ModelRunner(backend, decoder, cache, None)
    runner.warm_up(16, lambda *_: None)

    prompt = torch.randint(c.vocabulary, (workload.prompt,)).tolist()
    sequences = [new_sequence(prompt, top_k=40, logprobs=True) for _ in range(workload.sequences)]
    blocks_each = context // 16
    for i, sequence in enumerate(sequences):
        sequence.blocks = [*range(i * blocks_each, (i + 1) * blocks_each)]

    def step(batch, start):
        return runner.run(prepare_input([Chunk(s, start, len(s.tokens), (0,)) for s in batch], 16))

    # The accuracy check decodes from KV that was copied to the host and back, into another sequence's blocks.
    source, checked = sequences[0], sequences[-1]
    figures = {"prefill, tokens/s": workload.prompt / seconds(lambda: step([source], 0))}
    slots, all_kv = ints(range(workload.prompt)), (range(c.layers), range(c.kv_heads))
    wire = torch.empty(c.layers, 2, workload.prompt, c.kv_heads, c.head_size, dtype=torch.bfloat16)
    figures["KV out, GB/s"] = wire.nbytes / 1e9 / seconds(lambda: cache.read(slots, *all_kv, wire))
    into = slots + checked.blocks[0] * 16
    figures["KV in, GB/s"] = wire.nbytes / 1e9 / seconds(lambda: cache.write(into, *all_kv, wire))
    figures["batch, tokens/s"] = workload.sequences / seconds(lambda: step(sequences, workload.prompt - 1))
    figures["single, tokens/s"] = 1 / seconds(lambda: step([checked], workload.prompt - 1), workload.tokens)
    ours = []
    for _ in range(workload.tokens):
        sampled = step([checked], len(checked.tokens) - 1)
        checked.tokens += sampled.tokens
        ours += sampled.logprobs

    ids = torch.tensor([checked.tokens], device=device)
    fixed_length = {"max_new_tokens": workload.tokens, "min_new_tokens": workload.tokens, "pad_token_id": 0}
    their_prefill = seconds(lambda: model(ids[:, : workload.prompt], logits_to_keep=1))
    their_total = seconds(lambda: model.generate(ids[:, : workload.prompt], **fixed_length))
    figures["transformers prefill, tokens/s"] = workload.prompt / their_prefill
    figures["transformers single, tokens/s"] = (workload.tokens - 1) / (their_total - their_prefill)
    table = torch.zeros(c.parameters // 4, dtype=torch.bfloat16, device=device)
    figures["the GPU reads, GB/s"] = table.nbytes / 1e9 / seconds(table.max)
    read = 2 * (c.parameters - c.vocabulary * c.hidden) + wire.nbytes
    figures["single reads, GB/s"] = read / 1e9 * figures["single, tokens/s"]

    def logprobs():
        logits = model(ids[:, :-1], logits_to_keep=workload.tokens).logits[0]
        return logits.float().log_softmax(-1).gather(1, ids[0, workload.prompt :, None])[:, 0].cpu()

    theirs = logprobs()
    model.float()
    exact = logprobs()
    figures["our error"], figures["their error"] = (
        float((x - exact).abs().mean()) for x in (torch.tensor(ours), theirs)
    )
    print(*(f"{name}: {value:,.4g}" for name, value in figures.items()), sep="\n")
    assert figures["our error"] <= 2 * figures["their error"]


if __name__ == "__main__":
    measure(TINY if "--tiny" in sys.argv else LLAMA_8B)
