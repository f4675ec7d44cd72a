"""The HTTP application, and its routes that do not generate. generation_routes.py has the others."""

import time
from collections.abc import Sequence

from fastapi import FastAPI, Request
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.responses import JSONResponse, Response

from kvbaton import __version__
from kvbaton.common.errors import Code, KvbatonError, excerpt, unknown_model
from kvbaton.common.metrics import new_registry
from kvbaton.gateway.errors import error_response
from kvbaton.gateway.generation_routes import add_generation_routes
from kvbaton.gateway.ignored_fields import IgnoredFields
from kvbaton.gateway.middleware import ObservabilityMiddleware
from kvbaton.gateway.openapi import add_openapi, described
from kvbaton.gateway.page import add_page
from kvbaton.gateway.protocol import schemas
from kvbaton.gateway.protocol.base import Json
from kvbaton.gateway.protocol.requests import DetokenizeRequest, TokenizeRequest
from kvbaton.gateway.shutdown import Shutdown
from kvbaton.gateway.sites import Sites, SitesMiddleware
from kvbaton.gateway.uploads import Uploads
from kvbaton.gateway.upstream import Upstream

_EXPOSED_HEADERS = ["x-request-id", "request-id", "retry-after", "x-should-retry"]  # to a page's scripts


def create_app(
    upstream: Upstream, shutdown: Shutdown, allowed_origins: Sequence[str] = (), sites: Sites | None = None
) -> FastAPI:
    app = FastAPI(openapi_url=None)
    registry, started = new_registry(), int(time.time())
    uploads = Uploads(IgnoredFields(registry))
    if allowed_origins:
        app.add_middleware(
            CORSMiddleware,
            allow_origins=allowed_origins,
            allow_methods=["*"],
            allow_headers=["*"],
            expose_headers=_EXPOSED_HEADERS,
        )
    if sites:
        app.add_middleware(SitesMiddleware, sites=sites)
    app.add_middleware(ObservabilityMiddleware, registry=registry)
    add_generation_routes(app, upstream, uploads, shutdown)

    async def model_cards(request: Request) -> dict[str, schemas.Model]:
        status = await upstream.status(upstream.client(request))
        parents = dict.fromkeys([status["model"], *status["aliases"]]) | dict.fromkeys(
            status["adapters"], status["model"]
        )
        return {
            name: schemas.Model(
                id=name,
                object="model",
                created=started,
                owned_by="kvbaton",
                max_model_len=status["max_model_len"],
                parent=parent,
            )
            for name, parent in parents.items()
        }

    @app.post("/tokenize", **described(schemas.Tokens, TokenizeRequest))
    async def tokenize(request: Request) -> Response:
        client = upstream.client(request)
        body = await uploads.read(request, TokenizeRequest)
        tokens = await client.tokenize(
            body.text_or_chat(), body.add_special_tokens is not False, **body.chat_options()
        )
        context = (await upstream.status(client))["max_model_len"]
        return JSONResponse(schemas.Tokens(count=len(tokens), max_model_len=context, tokens=tokens))

    @app.post("/detokenize", **described(schemas.Text, DetokenizeRequest))
    async def detokenize(request: Request) -> Response:
        client = upstream.client(request)
        body = await uploads.read(request, DetokenizeRequest)
        return JSONResponse(schemas.Text(prompt=await client.detokenize(body.tokens)))

    @app.get("/v1/models", **described(schemas.Models))
    async def models(request: Request) -> Response:
        return JSONResponse(schemas.Models(object="list", data=list((await model_cards(request)).values())))

    @app.get("/v1/models/{name:path}", **described(schemas.Model))
    async def model(request: Request, name: str) -> Response:
        if name not in (cards := await model_cards(request)):
            raise unknown_model(name, list(cards))
        return JSONResponse(cards[name])

    @app.get("/version", **described(schemas.Version))
    async def version() -> Response:
        return JSONResponse(schemas.Version(version=__version__))

    @app.get("/health", **described(schemas.Health))
    async def health(request: Request) -> Response:
        try:
            if await upstream.ready():
                return JSONResponse(schemas.Health(status="ok"))
        except KvbatonError as error:
            return error_response(error, request.scope, 503)
        raise KvbatonError("No decode group is ready. See /status.", Code.UNAVAILABLE)

    @app.get("/status", **described(Json))
    async def status(request: Request) -> Response:
        return JSONResponse(await upstream.status(upstream.client(request)))

    @app.get("/metrics", include_in_schema=False)
    async def metrics() -> Response:
        return Response(generate_latest(registry), media_type=CONTENT_TYPE_LATEST)

    @app.get("/metrics/targets", **described(list[schemas.Targets]))
    async def metrics_targets(request: Request) -> Response:
        """Every service's metrics address, in the format of Prometheus's HTTP service discovery."""
        status = await upstream.status(upstream.client(request))
        services = [*status["groups"], *(router | {"role": "router"} for router in status["routers"])]
        targets = [
            schemas.Targets(targets=[s["metrics_address"]], labels={"component": s["role"]}) for s in services
        ]
        own = {"component": "gateway"} | ({"__scheme__": "https"} if request.url.scheme == "https" else {})
        return JSONResponse([schemas.Targets(targets=[request.url.netloc], labels=own), *targets])

    add_openapi(app)
    add_page(app)

    @app.exception_handler(KvbatonError)
    async def on_kvbaton_error(request: Request, error: KvbatonError) -> Response:
        return error_response(error, request.scope)

    @app.exception_handler(HTTPException)
    async def on_http_error(request: Request, error: HTTPException) -> Response:
        message = f"{request.method} {excerpt(request.url.path)}: {error.detail}."
        code = Code.NOT_FOUND if error.status_code == 404 else Code.INVALID_ARGUMENT
        response = error_response(KvbatonError(message, code), request.scope, error.status_code)
        request.scope["log_line"].reason = f"{error.detail[:1].upper()}{error.detail[1:]}."
        return response

    return app
