from concurrent.futures import ThreadPoolExecutor

import pytest

from kvbaton import Completion
from tests.support.mesh import EXACT, Mesh, fresh_prompt, wait_until
from tests.support.tiny import EOS, assert_parity

TOKEN_BYTES = 5 * 2 * 2 * 8 * 4


@pytest.mark.parametrize("length", [1, 15, 16, 17, 33])
def test_shorter_limits_give_prefixes_of_longer_ones(mesh, length):
    prompt, received = fresh_prompt(length), mesh.received()
    (longest,) = mesh.client.generate(prompt, max_tokens=16, **EXACT).choices
    assert_parity(mesh.model, prompt, longest)
    assert mesh.received() - received == length * TOKEN_BYTES
    for limit in (1, 2, 3, 16):
        (choice,) = mesh.client.generate(prompt, max_tokens=limit, **EXACT).choices
        assert (choice.token_ids, choice.finish_reason) == (longest.token_ids[:limit], "length")
        request = {
            "model": "tiny",
            "prompt": prompt,
            "max_tokens": limit,
            "temperature": 0,
            "extra_body": {"ignore_eos": True},
        }
        whole = mesh.openai.completions.create(**request)
        chunks = mesh.openai.completions.create(**request, stream=True)
        assert whole.choices[0].text == "".join(chunk.choices[0].text for chunk in chunks) == choice.text
        assert whole.usage.completion_tokens == limit


@pytest.mark.parametrize(
    ("token", "options"), [(EOS, {}), (ord("x"), {"stop": "x"}), (ord("x"), {"stop_token_ids": [ord("x")]})]
)
def test_nothing_follows_a_first_token_that_stops(mesh, token, options):
    (choice,) = mesh.client.generate(fresh_prompt(20), logit_bias={token: 100}, **options).choices
    assert (choice.token_ids, choice.text, choice.finish_reason) == ([token], "", "stop")


def test_some_choices_may_stop_at_the_first_token_while_others_go_on(mesh):
    coin = {ord("x"): 100, ord("y"): 100}
    done = mesh.client.generate(
        fresh_prompt(20), n=16, logit_bias=coin, temperature=5, stop="x", seed=0, max_tokens=200
    )
    assert {len(choice.token_ids) == 1 for choice in done.choices} == {True, False}
    for choice in done.choices:
        assert choice.token_ids == [*b"y" * len(choice.text), ord("x")]


def test_transferred_kv_is_not_counted_as_cached_and_only_missing_blocks_move(mesh):
    prompt = fresh_prompt(100)
    assert mesh.client.generate(prompt, max_tokens=2, **EXACT).usage.cached_tokens == 0
    received, computed, longer = mesh.received(), mesh.computed("prefill"), prompt + fresh_prompt(30)
    again = mesh.client.generate(longer, max_tokens=8, **EXACT)
    assert again.usage.cached_tokens == 96
    assert mesh.computed("prefill") - computed == 34
    assert mesh.received() - received == 34 * TOKEN_BYTES
    assert_parity(mesh.model, longer, again.choices[0])


def test_each_prompt_is_prefilled_and_moved_once_for_all_its_choices(mesh):
    before = mesh.computed("prefill"), mesh.computed("decode"), mesh.received()
    request = {"prompt": [fresh_prompt(64), fresh_prompt(80)], "n": 3, "max_tokens": 10, "ignore_eos": True}
    _, reply = mesh.post("completions", request)
    assert [(c["index"], c["finish_reason"]) for c in reply["choices"]] == [(i, "length") for i in range(6)]
    assert (reply["usage"]["prompt_tokens"], reply["usage"]["completion_tokens"]) == (144, 60)
    after = mesh.computed("prefill"), mesh.computed("decode"), mesh.received()
    assert [b - a for a, b in zip(before, after, strict=True)] == [144, 6 * 9, 144 * TOKEN_BYTES]


def test_every_choice_continues_from_the_right_kv(mesh):
    prompt = fresh_prompt(41)
    for choice in mesh.client.generate(prompt, n=4, max_tokens=12, **EXACT | {"temperature": 1}).choices:
        assert_parity(mesh.model, prompt, choice, greedy=False)


def test_a_seed_gives_the_same_tokens_under_any_load(mesh):
    options = {"max_tokens": 30, "seed": 7, "n": 2, "top_p": 0.9, "presence_penalty": 1.0, "logprobs": True}
    prompts = [fresh_prompt(10 + 20 * i) for i in range(12)]
    with ThreadPoolExecutor(12) as pool:
        together = list(pool.map(lambda prompt: mesh.client.generate(prompt, **options).choices, prompts))
    assert together == [mesh.client.generate(prompt, **options).choices for prompt in prompts]


def test_kv_moves_while_the_prompt_is_still_being_computed(mesh):
    stream = mesh.client.stream(fresh_prompt(8000), max_tokens=2)
    pulls, computed = mesh.total("decode", "kvbaton_kv_pulled_tokens_total"), mesh.computed("prefill")
    next(stream)
    wait_until(lambda: mesh.total("decode", "kvbaton_kv_pulled_tokens_total") > pulls, "a pull")
    assert mesh.computed("prefill") - computed < 8000
    assert Completion.of(stream).usage.prompt_tokens == 8000


@pytest.mark.slow
def test_a_small_decode_pool_is_never_jammed_by_incoming_kv(tiny):
    with Mesh(
        tiny(), "--remote-prefill", "always", "--decode-kv-blocks", 8, "--prefill-kv-blocks", 8
    ) as mesh:
        for length in (64, 30):  # of the shorter, several start at once and must be preempted
            prompts = [fresh_prompt(length) for _ in range(6)]
            with ThreadPoolExecutor(6) as pool:
                done = list(
                    pool.map(lambda prompt: mesh.client.generate(prompt, max_tokens=48, **EXACT), prompts)
                )
            for prompt, completion in zip(prompts, done, strict=True):
                assert len(completion.choices[0].token_ids) == 48
                assert_parity(mesh.model, prompt, completion.choices[0])
        assert mesh.received() == 6 * (64 + 30) * TOKEN_BYTES
        assert mesh.total("decode", "kvbaton_preemptions_total") > 0
        status, reply = mesh.post(
            "completions", {"prompt": fresh_prompt(100), "max_tokens": 48, "stream": True}
        )
        assert (status, reply["error"]["param"]) == (400, "max_tokens")
        assert "128 tokens" in reply["error"]["message"]
        mesh.assert_clean()


def test_a_salt_keeps_prefix_caches_apart(mesh):
    prompt = fresh_prompt(100)
    cached = [
        mesh.post("completions", {"prompt": prompt, "max_tokens": 2, "cache_salt": salt})[1]["usage"]
        for salt in ("a", "b", None, "a")
    ]
    assert [usage["prompt_tokens_details"]["cached_tokens"] for usage in cached] == [0, 0, 0, 96]
