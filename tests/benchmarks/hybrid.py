"""Times a hybrid model: `python -m tests.benchmarks.hybrid NAME FOLDER`. It is not a test.

The model has Qwen3.5-0.8B's text shape and random weights. It is written to FOLDER unless it is there.

  write         only writes it, for another server
  caches        the workloads chat-turns and system-prompt. Give Qwen3.5's --chat-template.
  speed         single and prefill, in turns with the memory limit, the arithmetic limit and any --url
  transformers  its single and prefill
  drafts        one stream with scripted drafts, in turns with the same stream without drafts

Other flags go to `serve`.
"""

import argparse
import asyncio
import random
import shutil
import time
from collections import defaultdict
from pathlib import Path
from unittest import mock

import torch
import transformers

from kvbaton.bench.client import random_prompt
from kvbaton.common.model.files import ModelFiles
from kvbaton.common.settings import WorkerSettings
from kvbaton.decode_svc.service import Decode
from kvbaton.engine.core.drafts import proposer
from kvbaton.engine.core.drafts.ngram import MATCH_LENGTHS, Match
from kvbaton.engine.core.loop import Engine
from kvbaton.engine.devices.detect import this_host
from kvbaton.engine.worker.process import Worker
from tests.benchmarks.limits import PREFILL_PROMPT, SINGLE_PROMPT, report_medians, time_beside_limits
from tests.support.engine import new_sequence
from tests.support.mesh import Mesh, run
from tests.support.shapes import config_json, tokenizer_of_size

TRANSFORMERS_STEPS = 32  # they all take about the same time
DRAFTED_TOKENS, RIGHT_SHARE = 200, 0.85


def write(options):
    folder = options.folder
    if not (folder / "model.safetensors").exists():
        shape = config_json("0.8B")
        tokenizer = tokenizer_of_size(shape["vocab_size"])
        tokenizer.save_pretrained(folder)
        shape |= {"bos_token_id": None, "eos_token_id": tokenizer.eos_token_id}
        torch.manual_seed(0)
        config = transformers.AutoConfig.for_model(**shape)
        transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
    if options.chat_template:
        shutil.copyfile(options.chat_template, folder / "chat_template.jinja")


def caches(options):
    with Mesh(options.folder, *options.flags) as mesh:
        servers = (f"--url={url}" for url in [mesh.http, *options.url])
        run("bench", "chat-turns", "system-prompt", *servers, capture_output=False, timeout=None)


def speed(options):
    with Mesh(options.folder, "--draft-tokens", 0, *options.flags) as mesh:
        time_beside_limits(mesh, options.repeats, options.url)


@torch.inference_mode()
def time_transformers(options):
    """The bare forward passes, with no server and no sampler."""

    def forward(tokens, cache=None):
        output = model(torch.tensor([tokens]), past_key_values=cache, use_cache=True, logits_to_keep=1)
        return [int(output.logits.argmax())], output.past_key_values

    torch.set_flush_denormal(True)  # random weights decay a state so fast that its products underflow
    runs = defaultdict(list)
    for dtype in (torch.bfloat16, torch.float32):
        model = transformers.AutoModelForCausalLM.from_pretrained(options.folder, dtype=dtype)
        for _ in range(options.repeats):
            last = forward(*forward(random_prompt(SINGLE_PROMPT)))
            started = time.perf_counter()
            for _ in range(TRANSFORMERS_STEPS):
                last = forward(*last)
            runs[f"{dtype}, single, tokens/s"].append(TRANSFORMERS_STEPS / (time.perf_counter() - started))
            started = time.perf_counter()
            forward(random_prompt(PREFILL_PROMPT))
            runs[f"{dtype}, prefill, tokens/s"].append(PREFILL_PROMPT / (time.perf_counter() - started))
    report_medians(runs)


class ScriptedLookup:
    """It takes the place of the n-gram lookup. The engine still chooses each draft's length."""

    def __init__(self, tokens, rng):
        answer = range(SINGLE_PROMPT, len(tokens))
        wrong = set(rng.sample(answer, round((1 - RIGHT_SHARE) * len(answer))))
        self._guesses = [token ^ (position in wrong) for position, token in enumerate(tokens)]

    def find(self, tokens, count):
        return Match(MATCH_LENGTHS[-1], self._guesses[len(tokens) :][:count])


class Stream:
    """The engine's listener, for one sequence that needs no reports."""

    def __init__(self, prompt, seed, salt):
        sampling = {"max_tokens": DRAFTED_TOKENS, "ignore_eos": True, "top_k": 40}
        self.sequence = new_sequence(prompt, **sampling, seed=seed, cache_salt=salt)
        self.times, self.drafted, self._ended = [], 0, asyncio.Event()
        self.tokens = list(prompt)

    async def run(self, engine):
        """Returns its tokens a second after the first."""
        engine.scheduler.add(self.sequence)
        async with asyncio.TaskGroup() as tasks:
            loop = tasks.create_task(engine.run(self))
            await self._ended.wait()
            loop.cancel()
        return (DRAFTED_TOKENS - 1) / (self.times[-1] - self.times[0])

    def on_outputs(self, outputs):
        for output in (each for each in outputs if each.tokens):
            self.times.append(time.perf_counter())
            self.tokens += [token.id for token in output.tokens]
            self.drafted += len(output.chunk.draft.tokens)
        if len(self.tokens) == SINGLE_PROMPT + DRAFTED_TOKENS:
            self._ended.set()

    def on_allocated(self, sequence):
        pass

    def flush_reports(self):
        pass


def drafts(options):
    """Two engines take turns on one rank. Each run has another salt, so neither reads the other's blocks."""
    settings = WorkerSettings.without_env(model=str(options.folder), kv_blocks=2048)
    worker, runs = Worker("decode", Decode, settings), defaultdict(list)
    rank, cache = worker.load_local_rank(worker.plan([this_host()])), ModelFiles.of(settings).config.cache

    async def measure():
        without_drafts = settings.model_copy(update={"draft_tokens": 0})
        engines = [Engine(rank, cache, each, grammars=None) for each in (without_drafts, settings)]
        for engine in engines:
            await engine.warm_up()
        for seed in range(options.repeats):
            prompt = random_prompt(SINGLE_PROMPT, rng := random.Random(seed))
            plain, drafted = (Stream(prompt, seed, str(seed)) for _ in engines)
            runs["without drafts, tokens/s"].append(plain_rate := await plain.run(engines[0]))
            with mock.patch.object(proposer, "NgramLookup", return_value=ScriptedLookup(plain.tokens, rng)):
                runs["with drafts, tokens/s"].append(drafted_rate := await drafted.run(engines[1]))
            assert drafted.tokens == plain.tokens
            runs["ratio"].append(drafted_rate / plain_rate)
            runs["a step's draft tokens"].append(drafted.drafted / len(drafted.times))
            runs["a step's new tokens"].append(DRAFTED_TOKENS / len(drafted.times))

    asyncio.run(measure())
    report_medians(runs)


def main():
    benchmarks = {"caches": caches, "speed": speed, "transformers": time_transformers, "drafts": drafts}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("name", choices=["write", *benchmarks])
    parser.add_argument("folder", type=Path)
    parser.add_argument("--chat-template", help="a file, which replaces the model's in FOLDER")
    parser.add_argument("--url", action="append", default=[], help="of a peer that serves FOLDER")
    parser.add_argument("--repeats", type=int, default=3)
    options, options.flags = parser.parse_known_args()
    write(options)
    if options.name in benchmarks:
        benchmarks[options.name](options)


if __name__ == "__main__":
    main()
