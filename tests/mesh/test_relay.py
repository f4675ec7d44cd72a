import asyncio

from kvbaton import AsyncClient, Completion


async def test_relayed_streams_are_independent_and_a_slow_one_merges_its_events(mesh):
    options = {"max_tokens": 200, "n": 3, "seed": 1, "ignore_eos": True, "logprobs": True}
    async with AsyncClient(mesh.grpc, relayed=True) as client:
        first = await anext(slow := client.stream("a", **options))
        await anext(abandoned := client.stream("b", ignore_eos=True))
        await abandoned.aclose()
        refused, quick = await asyncio.gather(
            client.generate("a", top_p=2),
            client.generate("a", **options | {"max_tokens": 400}),
            return_exceptions=True,
        )
        events = [first, *[event async for event in slow]]
    assert (refused.param, quick.usage.completion_tokens) == ("top_p", 1200)
    assert [(event.offset, bool(event.usage)) for event in events[1:]] == [(0, False), (0, False), (0, True)]
    assert Completion.of(events).choices == mesh.client.generate("a", **options).choices
