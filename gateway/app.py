"""The HTTP routes."""

import time

from fastapi import FastAPI, Request
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.exceptions import HTTPException
from starlette.responses import JSONResponse, Response

from kvbaton.common.errors import Code, KvbatonError, excerpt, unknown_model
from kvbaton.common.metrics import new_registry
from kvbaton.gateway.middleware import ObservabilityMiddleware
from kvbaton.gateway.page import add_page
from kvbaton.gateway.protocol.requests import (
    ChatCompletionRequest,
    CompletionRequest,
    DetokenizeRequest,
    GenerationRequest,
    TokenizeRequest,
)
from kvbaton.gateway.protocol.responses import ChatFormatter, CompletionFormatter, Json
from kvbaton.gateway.serving import GenerationResponse, error_response
from kvbaton.gateway.shutdown import Shutdown
from kvbaton.gateway.uploads import Uploads
from kvbaton.gateway.upstream import RouterClient, Upstream


def create_app(upstream: Upstream, shutdown: Shutdown) -> FastAPI:
    app = FastAPI(openapi_url=None)
    registry, started, uploads = new_registry(), int(time.time()), Uploads()
    app.add_middleware(ObservabilityMiddleware, registry=registry)

    def client_of(request: Request) -> RouterClient:
        return upstream.client(request.headers.get("authorization"))

    async def generate(
        request: Request, request_type: type[GenerationRequest], formatter: type[CompletionFormatter]
    ) -> Response:
        client = client_of(request)  # authenticates before the body is read
        body = await uploads.read(request, request_type)
        request.scope["request_id"] = request_id = f"{formatter.id_prefix}-{request.scope['request_id']}"
        model = body.model or await upstream.model(client)
        return GenerationResponse(client, body, formatter, model, request_id, shutdown)

    async def model_cards(request: Request) -> dict[str, Json]:
        status = await upstream.status(client_of(request))
        card = {
            "object": "model",
            "created": started,
            "owned_by": "kvbaton",
            "max_model_len": status["max_model_len"],
        }
        parents = {status["model"]: None} | dict.fromkeys(status["adapters"], status["model"])
        return {name: {"id": name, **card, "parent": parent} for name, parent in parents.items()}

    @app.post("/v1/chat/completions")
    async def chat(request: Request) -> Response:
        return await generate(request, ChatCompletionRequest, ChatFormatter)

    @app.post("/v1/completions")
    async def completions(request: Request) -> Response:
        return await generate(request, CompletionRequest, CompletionFormatter)

    @app.post("/tokenize")
    async def tokenize(request: Request) -> Response:
        client = client_of(request)
        body = await uploads.read(request, TokenizeRequest)
        tokens = await client.tokenize(
            body.text_or_chat(), body.add_special_tokens is not False, **body.chat_options()
        )
        context = (await upstream.status(client))["max_model_len"]
        return JSONResponse({"count": len(tokens), "max_model_len": context, "tokens": tokens})

    @app.post("/detokenize")
    async def detokenize(request: Request) -> Response:
        client = client_of(request)
        body = await uploads.read(request, DetokenizeRequest)
        return JSONResponse({"prompt": await client.detokenize(body.tokens)})

    @app.get("/v1/models")
    async def models(request: Request) -> Response:
        return JSONResponse({"object": "list", "data": list((await model_cards(request)).values())})

    @app.get("/v1/models/{name:path}")
    async def model(request: Request, name: str) -> Response:
        if name not in (cards := await model_cards(request)):
            raise unknown_model(name, list(cards))
        return JSONResponse(cards[name])

    @app.get("/health")
    async def health() -> Response:
        try:
            if await upstream.ready():
                return JSONResponse({"status": "ok"})
        except KvbatonError as error:
            return error_response(error, 503)
        raise KvbatonError("No decode group is ready. See /status.", Code.UNAVAILABLE)

    @app.get("/status")
    async def status(request: Request) -> Response:
        return JSONResponse(await upstream.status(client_of(request)))

    @app.get("/metrics")
    async def metrics() -> Response:
        return Response(generate_latest(registry), media_type=CONTENT_TYPE_LATEST)

    @app.get("/metrics/targets")
    async def metrics_targets(request: Request) -> Response:
        """Every service's metrics address, in the format of Prometheus's HTTP service discovery."""
        status = await upstream.status(client_of(request))
        services = [*status["groups"], *(router | {"role": "router"} for router in status["routers"])]
        targets = [{"targets": [s["metrics_address"]], "labels": {"component": s["role"]}} for s in services]
        return JSONResponse([{"targets": [request.url.netloc], "labels": {"component": "gateway"}}, *targets])

    add_page(app)

    @app.exception_handler(KvbatonError)
    async def on_kvbaton_error(_: Request, error: KvbatonError) -> Response:
        return error_response(error)

    @app.exception_handler(HTTPException)
    async def on_http_error(request: Request, error: HTTPException) -> Response:
        message = f"{request.method} {excerpt(request.url.path)}: {error.detail}."
        code = Code.NOT_FOUND if error.status_code == 404 else Code.INVALID_ARGUMENT
        return error_response(KvbatonError(message, code), error.status_code)

    return app
