"""/openapi.json. The routes read and write their bodies themselves, so each declares their types here."""

from functools import cache
from typing import Any

from fastapi import FastAPI
from fastapi.routing import APIRoute
from pydantic import TypeAdapter
from pydantic_core import to_json
from starlette.responses import Response

from kvbaton import __version__
from kvbaton.gateway.protocol import schemas
from kvbaton.gateway.protocol.base import Json

_SECURITY_SCHEMES = {
    "bearer": {"type": "http", "scheme": "bearer"},
    "x-api-key": {"type": "apiKey", "in": "header", "name": "x-api-key"},
}


def described(reply: Any, body: Any = None, streams: bool = False, error: Any = schemas.Error) -> Json:
    """Arguments for a route's decorator."""
    return {"openapi_extra": {"reply": reply, "body": body, "streams": streams, "error": error}}


def add_openapi(app: FastAPI) -> None:
    document = cache(lambda: to_json(_document(app)))

    @app.get("/openapi.json")
    async def openapi() -> Response:
        return Response(document(), media_type="application/json")


def _document(app: FastAPI) -> Json:
    routes = [(r, r.openapi_extra) for r in app.routes if isinstance(r, APIRoute) and r.openapi_extra]
    kinds = {types[role] for _, types in routes for role in ("reply", "body", "error")} - {None}
    by_kind, definitions = TypeAdapter.json_schemas(
        [(kind, "validation", TypeAdapter(kind)) for kind in kinds],
        ref_template="#/components/schemas/{model}",
    )

    def content(kind: Any) -> Json:
        return {"application/json": {"schema": by_kind[kind, "validation"]}}

    paths: dict[str, Json] = {}
    for route, types in routes:
        events = {"text/event-stream": {"schema": {"type": "string"}}} if types["streams"] else {}
        in_path = {"in": "path", "required": True, "schema": {"type": "string"}}
        operation = {
            "operationId": route.name,
            "parameters": [{"name": name, **in_path} for name in route.param_convertors],
            "responses": {
                "200": {"description": "Success.", "content": content(types["reply"]) | events},
                "default": {"description": "An error.", "content": content(types["error"])},
            },
        }
        if types["body"]:
            operation["requestBody"] = {"required": True, "content": content(types["body"])}
        paths.setdefault(route.path_format, {}).update(
            {method.lower(): operation for method in route.methods or ()}
        )
    return {
        "openapi": "3.1.0",
        "info": {"title": "kvbaton", "version": __version__},
        "paths": paths,
        "security": [{}, *({name: []} for name in _SECURITY_SCHEMES)],
        "components": {"schemas": definitions["$defs"], "securitySchemes": _SECURITY_SCHEMES},
    }
