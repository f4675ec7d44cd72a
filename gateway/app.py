"""The HTTP routes."""

import time

from fastapi import FastAPI, Request
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.responses import JSONResponse, Response

from kvbaton.common import limits
from kvbaton.common.errors import Code, KvbatonError, excerpt
from kvbaton.common.metrics import new_registry
from kvbaton.gateway.exchange import Exchange, error_response
from kvbaton.gateway.metrics import Measured
from kvbaton.gateway.replies import ChatReply, CompletionReply, Json
from kvbaton.gateway.requests import Body, ChatBody, CompletionBody
from kvbaton.gateway.upstream import Upstream


def create_app(upstream: Upstream) -> FastAPI:
    app = FastAPI(openapi_url=None)
    registry, started = new_registry(), int(time.time())
    app.add_middleware(Measured, registry=registry)

    async def generate(request: Request, kind: type[Body], reply: type[CompletionReply]) -> Response:
        body = kind.parse(await _read_body(request))
        return Exchange(upstream.client, body, reply, body.model or await upstream.model())

    async def model_card() -> Json:
        status = await upstream.status()
        card = {"id": status["model"], "object": "model", "created": started, "owned_by": "kvbaton"}
        return card | {"max_model_len": status["max_model_len"]}

    @app.post("/v1/chat/completions")
    async def chat(request: Request) -> Response:
        return await generate(request, ChatBody, ChatReply)

    @app.post("/v1/completions")
    async def completions(request: Request) -> Response:
        return await generate(request, CompletionBody, CompletionReply)

    @app.get("/v1/models")
    async def models() -> Response:
        return JSONResponse({"object": "list", "data": [await model_card()]})

    @app.get("/v1/models/{name:path}")
    async def model(name: str) -> Response:
        card = await model_card()
        if name != card["id"]:
            message = f"The model {excerpt(name)} does not exist. This mesh serves {card['id']}."
            raise KvbatonError(message, Code.NOT_FOUND, "model")
        return JSONResponse(card)

    @app.get("/health")
    async def health() -> Response:
        try:
            if (await upstream.status())["ready"]:
                return JSONResponse({"status": "ok"})
        except KvbatonError as error:
            return error_response(error, 503)
        raise KvbatonError("No decode group is ready. See /status.", Code.UNAVAILABLE)

    @app.get("/status")
    async def status() -> Response:
        return JSONResponse(await upstream.status())

    @app.get("/metrics")
    async def metrics() -> Response:
        return Response(generate_latest(registry), media_type=CONTENT_TYPE_LATEST)

    @app.exception_handler(KvbatonError)
    async def refused(_: Request, error: KvbatonError) -> Response:
        return error_response(error)

    @app.exception_handler(HTTPException)
    async def unroutable(request: Request, error: HTTPException) -> Response:
        message = f"{request.method} {excerpt(request.url.path)}: {error.detail}."
        code = Code.NOT_FOUND if error.status_code == 404 else Code.INVALID_ARGUMENT
        return error_response(KvbatonError(message, code), error.status_code)

    return app


async def _read_body(request: Request) -> bytes:
    body = bytearray()
    try:
        async for part in request.stream():
            body += part
            if len(body) > limits.MAX_MESSAGE_BYTES:
                raise HTTPException(413, f"the body is over {limits.MAX_MESSAGE_BYTES >> 20} MiB")
    except ClientDisconnect:
        raise KvbatonError("The client left.", Code.CANCELLED) from None
    return bytes(body)
