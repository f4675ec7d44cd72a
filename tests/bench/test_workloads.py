"""What the workloads send, and what they make of the answers, with a server that only pretends."""

import json
from dataclasses import dataclass, field, replace

import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer as LocalServer

from kvbaton import KvbatonError
from kvbaton.bench import run
from kvbaton.bench.client import CompletionsClient, open_session
from kvbaton.bench.goodput import LatencyTargets
from kvbaton.bench.texts.sets import SET_NAMES, TextSet
from kvbaton.bench.traffic import Lengths, RandomTraffic
from kvbaton.bench.workloads import tasks
from kvbaton.bench.workloads.options import WorkloadOptions

TRAFFIC = RandomTraffic(Lengths.parse("8", ""), Lengths.parse("8", ""))
OPTIONS = WorkloadOptions(
    1, 1, 1, 1, 1, 1, 1, LatencyTargets(1, 1), TRAFFIC, 1, None, 1, TextSet.read("tuning")
)
PROMPT_TOKENS, CACHED_TOKENS = 100, 64


@dataclass
class FakeServer:
    """Each choice is one chunk that stands for max_tokens tokens."""

    owner: str = "someone"
    lacks: str = ""  # n, logprobs, usage or prompt_tokens_details
    bodies: list[dict] = field(default_factory=list)

    async def models(self, _):
        return web.json_response({"data": [{"id": "fake", "owned_by": self.owner}]})

    async def generate(self, request):
        self.bodies.append(body := await request.json())
        n = 1 if self.lacks == "n" else body.get("n", 1)
        choice = {"delta": {"content": f"answer to {len(body.get('messages', []))} messages"}}
        choice["logprobs"] = {"content": []} if body.get("logprobs") and self.lacks != "logprobs" else None
        usage = {"prompt_tokens": PROMPT_TOKENS, "completion_tokens": n * body["max_tokens"]}
        if self.lacks != "prompt_tokens_details":
            usage["prompt_tokens_details"] = {"cached_tokens": CACHED_TOKENS}
        chunks = [{"choices": [choice | {"index": index}]} for index in range(n)]
        chunks += [{"choices": [], "usage": usage}] * (self.lacks != "usage" or "prompt" in body)
        return web.Response(text="".join(f"data: {json.dumps(chunk)}\n\n" for chunk in chunks))

    def listening(self):
        app = web.Application()
        app.router.add_get("/v1/models", self.models)
        app.router.add_post("/v1/{route:.*completions}", self.generate)
        return LocalServer(app)


async def figures_of(workload, fake):
    async with fake.listening() as server:
        report = await run.compare([workload], [url := str(server.make_url(""))], None, None, OPTIONS, 1)
    del fake.bodies[0]  # the warm-up
    return {result["figure"]: result["median"][url] for result in report["results"]}


async def test_agent_resends_the_model_s_answers_and_makes_every_third_turn_a_strict_call():
    figures = await figures_of("agent", fake := FakeServer())
    assert figures["output tokens"] == 8 * (60 + 250 + 60)
    assert (figures["prompt tokens"], figures["prompt tokens computed"]) == (24 * 100, 24 * 36)
    assert len({body["messages"][0]["content"] for body in fake.bodies}) == 1
    assert len({body["messages"][-1]["content"] for body in fake.bodies}) == 24
    for body in fake.bodies:
        answers = [each["content"] for each in body["messages"] if each["role"] == "assistant"]
        assert answers == [f"answer to {2 * turn + 2} messages" for turn in range(len(answers))]
        assert ("response_format" in body, body["temperature"]) == (len(answers) % 3 == 0, 0)


@pytest.mark.parametrize(("owner", "requests"), [("vllm", 8), ("llamacpp", 64)])
async def test_rollouts_counts_the_tokens_of_64_choices_however_they_are_asked_for(owner, requests):
    figures = await figures_of("rollouts", fake := FakeServer(owner))
    assert (figures["requests"], figures["output tokens"]) == (requests, 64 * 128)
    assert [body["n"] for body in fake.bodies] == [64 // requests] * requests


@pytest.mark.parametrize(
    ("lacks", "error"), [("n", "made 1 of 8 choices"), ("logprobs", "no logprobs"), ("usage", "no usage")]
)
async def test_a_server_that_does_less_than_was_asked_gets_no_figure(lacks, error):
    with pytest.raises(KvbatonError, match=error):
        await figures_of("rollouts", FakeServer(lacks=lacks))


async def test_computed_tokens_are_not_guessed_for_a_server_that_does_not_report_its_cache():
    figures = await figures_of("schema", FakeServer(lacks="prompt_tokens_details"))
    assert list(figures) == ["an answer, s", "output tokens", "prompt tokens"]


async def test_shared_caches_its_prefix_first_and_long_is_one_request():
    figures = await figures_of("shared", fake := FakeServer())
    first, *streams = fake.bodies
    assert (len(first["prompt"]), figures["output tokens"]) == (2048, 16 * 48)
    assert all(body["prompt"][:-1] == first["prompt"] for body in streams)
    assert len({body["prompt"][-1] for body in streams}) == 16
    await figures_of("long", fake := FakeServer())
    assert [(len(body["prompt"]), body["max_tokens"]) for body in fake.bodies] == [(6000, 48)]


@pytest.mark.parametrize("workload", ["agent", "rollouts", "schema"])
async def test_servers_get_the_same_requests_and_no_run_can_gain_from_another(workload, monkeypatch):
    monkeypatch.setattr(run, "SETTLE_SECONDS", 0)
    fakes = FakeServer(), FakeServer()
    async with fakes[0].listening() as first, fakes[1].listening() as second:
        await run.compare(
            [workload], [str(each.make_url("")) for each in (first, second)], None, None, OPTIONS, 2
        )
    by_salt = {}
    for body in fakes[0].bodies[1:] + fakes[1].bodies[1:]:
        by_salt.setdefault(body.pop("cache_salt"), []).append(body)
    runs = [sorted(bodies, key=json.dumps) for bodies in by_salt.values()]
    assert len(runs) == 4
    assert runs[:2] == runs[2:]
    for earlier, later in zip(runs[0], runs[1], strict=True):
        assert earlier["messages"][0]["content"][:20] != later["messages"][0]["content"][:20]
        assert "response_format" not in earlier or earlier["response_format"] != later["response_format"]


def test_the_two_sets_are_whole_and_share_no_text():
    texts = []
    for each in map(TextSet.read, SET_NAMES):
        assert [len(turns) for turns in each.conversations] == [6] * 4
        assert len(each.tasks) == len({json.dumps(record.schema) for record in each.records}) == 8
        for call in each.call_schema["anyOf"]:
            assert json.dumps(call["properties"]["arguments"]) in each.system_prompt
        turns = [turn for turns in each.conversations for turn in turns]
        texts += [each.system_prompt, *each.tasks, *(record.text for record in each.records)]
        texts += [text for turn in turns for text in (turn.result, turn.request)]
    assert len(set(texts)) == len(texts)
    with pytest.raises(KvbatonError, match="Choose held-out or tuning"):
        TextSet.read("../tuning")


@pytest.mark.parametrize("workload", [tasks.agent, tasks.rollouts, tasks.schema])
async def test_a_mesh_accepts_the_requests(mesh, workload, monkeypatch):
    monkeypatch.setattr(tasks, "ROLLOUTS", 2)
    texts = OPTIONS.texts
    turns = [replace(texts.conversations[0][0], result="ok")]
    short = TextSet("Call a tool.", texts.call_schema, [turns], texts.tasks[:1], texts.records[:1])
    async with open_session() as session:
        figures = await workload(CompletionsClient(session, mesh.http, None), replace(OPTIONS, texts=short))
    assert figures["output tokens"] > 0
    assert 0 < figures["prompt tokens computed"] <= figures["prompt tokens"]
