"""Measurements on one GPU of 80 GB: `python -m tests.benchmarks.gpu NAME`.

They add to those of `kvbaton selftest`. The weights are random, so they need no network.
"""

import json
import sys
import tempfile
import time
from pathlib import Path
from statistics import median
from unittest.mock import patch

import torch
import transformers
from safetensors.torch import save_file

from kvbaton.common.model.families import parse_config
from kvbaton.engine.core.batching import prepare_input
from kvbaton.engine.core.step_builder import Chunk
from kvbaton.engine.kernels.minifloats import MinifloatWeights
from kvbaton.engine.kernels.specs import StepLimits
from kvbaton.engine.kernels.weights import QuantizedWeights
from kvbaton.engine.kv.cache_shape import cache_shape
from kvbaton.engine.models.async_runner import AsyncModelRunner
from kvbaton.engine.models.loader import Loader
from kvbaton.engine.models.weight_loader import WeightLoader
from kvbaton.engine.sharding import Shard
from kvbaton.selftest.random_model import RandomCheckpoint, config_json, model_config
from tests.benchmarks.faults import report
from tests.support.backends import FP8, make_backend
from tests.support.engine import give_pages, new_sequence
from tests.support.mesh import Mesh, run
from tests.support.tiny import byte_tokenizer

QWEN3_30B_A3B = {"model_type": "qwen3_moe", "vocab_size": 151936, "hidden_size": 2048, "head_dim": 128}
QWEN3_30B_A3B |= {"intermediate_size": 6144, "moe_intermediate_size": 768, "num_hidden_layers": 48}
QWEN3_30B_A3B |= {"num_attention_heads": 32, "num_key_value_heads": 4, "max_position_embeddings": 8192}
QWEN3_30B_A3B |= {"num_experts": 128, "num_experts_per_tok": 8}


class Model:
    """A runner with KV for `sequences` of `context` tokens each."""

    def __init__(self, config, loader, checkpoint, context, sequences, kv_dtype=torch.bfloat16):
        shard, self.context = Shard(config), context
        backend = make_backend("triton", limits=StepLimits(context, 128, sequences, context))
        decoder = loader(shard, checkpoint, backend, torch.bfloat16).decoder(context)
        shape = cache_shape(shard, sequences * context // 16, 16, kv_dtype)
        self.runner = AsyncModelRunner(backend, decoder, backend.kv_cache(shape), None)

    def step(self, prompts, start, **sampling):
        chunks, blocks = [], self.context // 16
        for i, prompt in enumerate(prompts):
            sequence = give_pages(new_sequence(prompt, **sampling), range(i * blocks, (i + 1) * blocks))
            chunks.append(Chunk(sequence, start, len(prompt), (0,)))
        return prepare_input(chunks, 16)

    def seconds(self, step, repeats=8):
        """For each step, while the next is queued."""
        self.runner.run(step)
        finish, times = self.runner.start(step), []
        for _ in range(repeats):
            finish_last, finish = finish, self.runner.start(step)
            times.append(finish_last().seconds)
        finish()
        return median(times)


class CheckpointInMemory(dict):
    def unread(self, prefix=""):
        return []

    def read(self, name, shape, dtype, *part, **_):
        return self[name].to(dtype) if len(shape) > 1 else self[name].to("cpu", dtype)


@torch.no_grad()
def accuracy(shape="8B", prompt=2048, tokens=32):
    """Raises if our logprobs' error against float32 is over twice that of transformers in bfloat16."""
    torch.manual_seed(0)
    with torch.device("cuda" if torch.cuda.is_available() else "cpu"):
        config = transformers.AutoConfig.for_model(**config_json(shape))
        theirs = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    ours = Model(model_config(shape), Loader, CheckpointInMemory(theirs.state_dict()), prompt + 32, 1)
    ids, logprobs = torch.randint(config.vocab_size, (prompt,)).tolist(), []
    for start in [0, *range(prompt, prompt + tokens - 1)]:
        sampled = ours.runner.run(ours.step([ids], start, top_k=40, logprobs=True))
        ids, logprobs = ids + sampled.tokens, logprobs + sampled.logprobs
    ids = torch.tensor([ids], device=theirs.device)

    def their_logprobs():
        logits = theirs(ids[:, :-1], logits_to_keep=tokens).logits[0]
        return logits.float().log_softmax(-1).gather(1, ids[0, prompt:, None])[:, 0].cpu()

    rounded, exact = their_logprobs(), theirs.float() and their_logprobs()
    our_error, their_error = (float((x - exact).abs().mean()) for x in (torch.tensor(logprobs), rounded))
    report("mean error of a logprob", ours=our_error, transformers=their_error)
    assert our_error <= 2 * their_error


def loader_for(format):
    """Makes up each matrix in the GPU's memory. Quantized ones have groups of 128, as AWQ's do."""

    class RandomLoader(Loader):
        def decoder(self, context):
            with patch.object(WeightLoader, "weights", RandomLoader.weights):  # for the layers' loaders
                return super().decoder(context)

        def weights(self, part):
            (outputs, inputs), device = part.shape, self.backend.device.device
            if format == "bfloat16" or not part.module.endswith("_proj"):
                return torch.empty(part.shape, dtype=self.dtype, device=device).normal_(0, inputs**-0.5)
            scales = torch.full((outputs, inputs // 128), inputs**-0.5 / 4)
            if format == "fp8":
                values = torch.randn(part.shape, device=device).mul(4).to(FP8).view(torch.uint8)
                ones = torch.ones(outputs)
                return MinifloatWeights(8, values, scales, torch.float32, ones, 128, 0, inputs, self.dtype)
            values = torch.randint(16, part.shape, dtype=torch.uint8, device=device)
            parameters = scales.half(), torch.full_like(scales, 7.5).half(), torch.arange(inputs) // 128
            return QuantizedWeights(4, values, *parameters, 16, self.dtype)

    return RandomLoader


def formats(*names):
    """Tokens a second of a prompt of 2,048, and of one and of 32 greedy streams with such a context."""
    cases = {name: (model_config("8B"), name, torch.bfloat16) for name in ("bfloat16", "int4", "fp8")}
    cases["fp8-kv"] = model_config("8B"), "bfloat16", FP8
    cases["experts"] = parse_config(QWEN3_30B_A3B), "bfloat16", torch.bfloat16
    for name in names or cases:
        config, format, kv_dtype = cases[name]
        model = Model(config, loader_for(format), RandomCheckpoint(), 2048, 32, kv_dtype)
        prompts, loaded = torch.randint(config.vocabulary, (32, 2048)).tolist(), torch.cuda.memory_allocated()
        torch.cuda.reset_peak_memory_stats()
        report(
            name,
            prefill=2048 / model.seconds(model.step(prompts[:1], 0, temperature=0), 3),
            single=1 / model.seconds(model.step(prompts[:1], 2047, temperature=0)),
            batch=32 / model.seconds(model.step(prompts, 2047, temperature=0)),
            step_peak_gb=(torch.cuda.max_memory_allocated() - loaded) / 1e9,
        )
        del model


def mesh(shape="8B", *workloads):
    """`kvbaton bench` against `kvbaton serve` with its default flags."""
    config, checkpoint = model_config(shape), RandomCheckpoint()
    Loader(Shard(config), checkpoint, make_backend("torch"), torch.bfloat16, shapes_only=True).decoder(1)
    tokenizer = json.loads(byte_tokenizer().to_str()) | {"added_tokens": [], "post_processor": None}
    tokenizer["model"]["vocab"] |= {f"w{id}": id for id in range(256, config.vocabulary)}
    with tempfile.TemporaryDirectory() as name:
        folder, files = Path(name), {key: f"{key}.safetensors" for key in checkpoint.tensors}
        for key, tensor in checkpoint.tensors.items():
            save_file({key: tensor}, folder / files[key])
        (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))
        (folder / "config.json").write_text(json.dumps(config_json(shape) | {"dtype": "bfloat16"}))
        (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
        started = time.perf_counter()
        with Mesh(folder, start_timeout=300) as served:
            report("serve", ready_s=time.perf_counter() - started)
            done = run("bench", *workloads, "--url", served.http)
            print(done.stderr if done.returncode else done.stdout)


if __name__ == "__main__":
    {each.__name__: each for each in (accuracy, formats, mesh)}[sys.argv[1]](*sys.argv[2:])
