"""An answer is parsed in the same way by the router that takes it over."""

import pytest

from kvbaton import Completion
from kvbaton.simulation.clock import run_simulation
from tests.support.simulation import answer, assert_clean, mesh_of
from tests.support.talk import GEMMA4, HARMONY

HI = [{"role": "user", "content": "Hi"}]
SCHEMA = {"properties": {"x": {"enum": ["one two three", "four five six"]}}, "required": ["x"]}
TOOL = {"type": "function", "function": {"name": "f", "parameters": SCHEMA | {"additionalProperties": False}}}
OPTIONS = {"tools": [TOOL], "tool_choice": TOOL, "seed": 1, "max_tokens": 200}


@pytest.mark.slow
@pytest.mark.parametrize("template", [HARMONY, GEMMA4], ids=["harmony", "gemma4"])
@pytest.mark.parametrize("received", [5, 30])
def test_a_call_outlives_its_router(tiny, tmp_path, template, received):
    (path := tmp_path / "template.jinja").write_text(template)

    async def main():
        async with mesh_of(tiny(), routers=2, chat_template=str(path)) as mesh:
            (expected,) = await answer(mesh, HI, OPTIONS)
            events = []
            async for event in mesh.client.stream(HI, **OPTIONS):
                events.append(event)
                if len(events) == received:
                    mesh.routers[0].kill()
            (choice,) = Completion.of(events).choices
            assert (len(events) > received, events[-1].timings) == (True, None)  # a resumed answer has none
            assert (choice.text, choice.finish_reason) == ("", "tool_calls")
            assert choice.tool_calls[0].arguments == expected.tool_calls[0].arguments
            await assert_clean(mesh)

    run_simulation(main())
