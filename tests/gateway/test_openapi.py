import json
import re

import jsonschema
import pytest

import kvbaton
from tests.support.mesh import http

HI = [{"role": "user", "content": "Hi"}]
FUNCTION = {"name": "f", "parameters": {"properties": {}, "additionalProperties": False}}
CALL = {"tool_choice": "required", "parallel_tool_calls": False}


@pytest.mark.parametrize(
    ("route", "body"),
    [
        (
            "/v1/chat/completions",
            {"messages": HI, "tools": [{"type": "function", "function": FUNCTION}]} | CALL,
        ),
        ("/v1/completions", {"prompt": "Hi", "stop": "a", "logprobs": 1}),
        ("/v1/responses", {"input": "Hi", "max_output_tokens": 3}),
        ("/v1/responses", {"input": HI, "tools": [{"type": "function", **FUNCTION}]} | CALL),
        ("/v1/messages", {"messages": HI, "max_tokens": 3, "system": "Be brief."}),
        ("/v1/messages", {"messages": HI, "max_tokens": 0}),
        ("/v1/messages/count_tokens", {"messages": HI}),
        ("/tokenize", {"prompt": "Hi"}),
        ("/detokenize", {"tokens": [-1]}),
        ("/v1/models", None),
        ("/version", None),
        ("/health", None),
        ("/metrics/targets", None),
    ],
)
def test_real_requests_and_replies_fit_the_schemas(mesh, route, body):
    document = json.loads(http(f"http://{mesh.http}/openapi.json")[1])
    operation = document["paths"][route]["post" if body else "get"]

    def fits(value, described):
        schema = described["content"]["application/json"]["schema"] | {"components": document["components"]}
        return jsonschema.Draft202012Validator(schema).is_valid(value)

    status, reply = http(f"http://{mesh.http}{route}", body)
    described = operation["responses"]["200" if status == 200 else "default"]
    assert (fits(json.loads(reply), described), fits({}, described)) == (True, False)
    if body:
        assert fits(body, operation["requestBody"])
        assert not fits(body | {"model": 5}, operation["requestBody"])


def test_every_reference_resolves_and_the_version_is_the_packages(mesh):
    text = http(f"http://{mesh.http}/openapi.json")[1]
    assert set(re.findall(r'"#/components/schemas/([^"]+)"', text)) == set(
        json.loads(text)["components"]["schemas"]
    )
    assert json.loads(http(f"http://{mesh.http}/version")[1]) == {"version": kvbaton.__version__}
