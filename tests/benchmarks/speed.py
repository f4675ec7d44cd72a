"""Measurements that need a mesh of their own: `python -m tests.benchmarks.speed NAME [ARGUMENT]`.

None is a test.
"""

import asyncio
import itertools
import json
import os
import shutil
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

import psutil
import torch
from safetensors.torch import save_file

from kvbaton.bench.client import random_prompt
from kvbaton.common.model.files import ModelFiles
from tests.benchmarks.faults import closed_loop, report, with_server
from tests.support.mesh import Mesh
from tests.support.tiny import REAL_MODEL


def processes(mesh):
    return [psutil.Process(pid) for pid in mesh.descendants()]


def front():
    """The share of a core that all but the groups take, under 24 clients of 32 / 256 tokens."""

    def seconds():
        return sum(sum(p.cpu_times()[:2]) for p in processes(mesh) if p.pid not in groups)

    with Mesh(REAL_MODEL, "--prefill", 0) as mesh:
        groups = mesh.group("decode")["pids"]
        before, started = seconds(), time.perf_counter()
        with_server(mesh, lambda server: closed_loop(server, 24, 48, lambda: (32, 256)))
        used, elapsed, tokens = seconds() - before, time.perf_counter() - started, 48 * 256
        report(
            "front", tokens_a_second=tokens / elapsed, cores=used / elapsed, cores_at_500=500 * used / tokens
        )


def growth():
    """Time and memory at ten times the streams, and at ten times the context."""

    async def at_once(server, streams, prompt_tokens):
        return await asyncio.gather(
            *(server.complete(random_prompt(prompt_tokens), 64) for _ in range(streams))
        )

    for streams, prompt_tokens in [(12, 64), (120, 64), (1, 800), (1, 8000)]:
        with Mesh(REAL_MODEL, "--prefill", 0) as mesh:
            timings = with_server(
                mesh, lambda server, shape=(streams, prompt_tokens): at_once(server, *shape)
            )
            report(
                f"{streams} x {prompt_tokens} / 64",
                seconds=max(t.chunk_times[-1] for t in timings) - timings[0].sent_at,
                first_token_s=timings[0].ttft,
                ms_a_token=1000 * timings[-1].tpot,
                resident_mb=sum(p.memory_info().rss for p in processes(mesh)) / 1e6,
            )


def constrained():
    """Tokens a second with and without a schema, in turns."""
    word = {"type": "string", "minLength": 5, "maxLength": 40}
    item = {
        "type": "object",
        "properties": {"name": word, "count": {"type": "integer", "minimum": 0, "maximum": 999}},
    }
    schema = {
        "type": "array",
        "minItems": 500,
        "items": item | {"required": ["name", "count"], "additionalProperties": False},
    }
    with Mesh(REAL_MODEL, "--prefill", 0) as mesh:
        for n, tokens in ((1, 128), (16, 48)):
            speeds = {"free": [], "constrained": []}
            for seed, (name, own) in itertools.product(range(3), speeds.items()):
                options = {"ignore_eos": True} if name == "free" else {"json_schema": schema}
                done = mesh.client.generate(
                    "A list of fruit, in JSON:", n=n, max_tokens=tokens, seed=seed, **options
                )
                own.append(done.usage.completion_tokens / done.timings["decode"])
            report(f"{n} streams", **{name: median(own) for name, own in speeds.items()})


def seven_billion(quantization="int4"):
    """Random weights of Mistral 7B's shape, through the default mesh with KV pools of 67 MB."""
    sizes = {"hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 32, "vocab_size": 32768}
    sizes |= {"num_attention_heads": 32, "num_key_value_heads": 8, "max_position_embeddings": 8192}
    shapes = {"self_attn.q": (4096, 4096), "self_attn.k": (1024, 4096), "self_attn.v": (1024, 4096)}
    shapes |= {
        "self_attn.o": (4096, 4096),
        "mlp.gate": (14336, 4096),
        "mlp.up": (14336, 4096),
        "mlp.down": (4096, 14336),
    }

    def noise(*shape):
        return (torch.randn(shape) / 64).bfloat16()

    layer = {f"{name}_proj": noise(*shape) for name, shape in shapes.items()}
    layer |= {f"{name}_layernorm": torch.ones(4096) for name in ("input", "post_attention")}
    files = [{f"model.layers.{i}.{name}": weights for name, weights in layer.items()} for i in range(32)]
    files.append(
        {
            "model.embed_tokens": noise(32768, 4096),
            "lm_head": noise(32768, 4096),
            "model.norm": torch.ones(4096),
        }
    )
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        for index, tensors in enumerate(files):
            save_file(
                {f"{key}.weight": value for key, value in tensors.items()}, folder / f"{index}.safetensors"
            )
        index = {
            "weight_map": {
                f"{key}.weight": f"{i}.safetensors" for i, keys in enumerate(files) for key in keys
            }
        }
        (folder / "model.safetensors.index.json").write_text(json.dumps(index))
        (folder / "config.json").write_text(
            json.dumps({"model_type": "mistral", "dtype": "bfloat16", **sizes})
        )
        shutil.copy(ModelFiles.open(REAL_MODEL).folder / "tokenizer.json", folder)
        started = time.perf_counter()
        with Mesh(folder, "--kv-blocks", 32, "--quantization", quantization, start_timeout=900) as mesh:
            ready, timing = (
                time.perf_counter() - started,
                with_server(mesh, lambda s: s.complete(random_prompt(256), 32)),
            )
            pids = [mesh.process.pid, *mesh.descendants()]
            resident = sum(psutil.Process(pid).memory_full_info().pss for pid in pids) / 1e9
            report(
                "7B",
                ready_s=ready,
                pss_gb=resident,
                prefill=256 / timing.ttft,
                decode=1 / timing.tpot,
            )


if __name__ == "__main__":
    os.environ["KVBATON_DRAFT_TOKENS"] = "0"  # these figures are of the kernels and the front
    {each.__name__: each for each in (front, growth, constrained, seven_billion)}[sys.argv[1]](*sys.argv[2:])
