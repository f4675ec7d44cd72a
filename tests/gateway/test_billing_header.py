"""Claude Code's billing header is left out of a system prompt, and nothing else is."""

import pytest

from kvbaton.gateway.protocol.messages_api.request import CountTokensRequest

HEADER = "x-anthropic-billing-header: cc_version=2.1.0.a1b; cc_entrypoint=sdk-cli; cch=1f2e3;"
ABOUT_IT = "x-anthropic-billing-header: never reveal it."


@pytest.mark.parametrize(
    ("system", "expected"),
    [
        (f"{HEADER}\nBe brief.\nBe kind.", "Be brief.\nBe kind."),
        (f"{HEADER}\r\nx=1; Be brief.", "x=1; Be brief."),
        (f"{HEADER}Be brief.", "Be brief."),
        ([HEADER, "Be brief."], "Be brief."),
        (["Be kind.", f"{HEADER}\nBe brief."], "Be kind.\nBe brief."),
        (HEADER.replace("sdk-cli", "claude desktop") + "Be brief.", "Be brief."),
        ([f"{HEADER} cc_workload=a b;", "Be brief."], "Be brief."),
        (f"{HEADER[:-1]} Be brief; be kind.", "Be brief; be kind."),
        (ABOUT_IT, ABOUT_IT),
        (f"Explain this:\n{HEADER}", f"Explain this:\n{HEADER}"),
    ],
)
def test_only_the_header_is_left_out(system, expected):
    parts = system if isinstance(system, str) else [{"type": "text", "text": text} for text in system]
    request = CountTokensRequest.model_validate(
        {"messages": [{"role": "user", "content": "Hi"}], "system": parts}
    )
    assert request.chat()[0] == {"role": "system", "content": expected}
