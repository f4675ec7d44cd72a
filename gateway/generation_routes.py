"""The routes that generate text: OpenAI's completions, chat and responses, and Anthropic's messages."""

from typing import TypeVar

from fastapi import FastAPI, Request
from starlette.responses import JSONResponse, Response

from kvbaton.client.messages import ChatOptions, Prompt
from kvbaton.common import limits
from kvbaton.common.errors import KvbatonError
from kvbaton.gateway.openapi import described
from kvbaton.gateway.protocol import schemas
from kvbaton.gateway.protocol.base import Json
from kvbaton.gateway.protocol.messages_api.reply import MessagesFormatter
from kvbaton.gateway.protocol.messages_api.request import CountTokensRequest, MessagesRequest
from kvbaton.gateway.protocol.requests import ChatCompletionRequest, CompletionRequest, GenerationRequest
from kvbaton.gateway.protocol.responses import ChatFormatter, CompletionFormatter, TokenIdsFormatter
from kvbaton.gateway.protocol.responses_api.reply import ResponsesFormatter
from kvbaton.gateway.protocol.responses_api.request import ResponsesRequest
from kvbaton.gateway.protocol.triggers import check_trigger
from kvbaton.gateway.serving.blocks import BlockResponse
from kvbaton.gateway.serving.completions import CompletionResponse
from kvbaton.gateway.serving.generation import Generation
from kvbaton.gateway.shutdown import Shutdown
from kvbaton.gateway.uploads import Uploads
from kvbaton.gateway.upstream import RouterClient, Upstream

Body = TypeVar("Body", bound=GenerationRequest)


def add_generation_routes(app: FastAPI, upstream: Upstream, uploads: Uploads, shutdown: Shutdown) -> None:
    async def read(request: Request, kind: type[Body]) -> Body:
        upstream.client(request)  # authenticates before the body is read
        return await uploads.read(request, kind)

    async def check_length(
        request: Request, chat: list[Json], options: ChatOptions, trigger: int | None
    ) -> None:
        if trigger is not None:
            check_trigger(len(await upstream.client(request).tokenize(chat, **options)), trigger, "tokens")

    async def generation_of(
        request: Request, body: GenerationRequest, prompts: list[Prompt], id_prefix: str
    ) -> Generation:
        request.scope["request_id"] = request_id = id_prefix + request.scope["request_id"]
        client = upstream.client(request)
        model = body.model or await upstream.model(client)
        return Generation(
            request_id,
            model,
            prompts,
            body.options(),
            body.reasoning_budget(),
            body.stream,
            body.http_params(),
            client,
            shutdown,
        )

    @app.post(
        "/v1/chat/completions", **described(schemas.ChatCompletion, ChatCompletionRequest, streams=True)
    )
    async def chat(request: Request) -> Response:
        body = await read(request, ChatCompletionRequest)
        generation = await generation_of(request, body, body.prompts(), "chatcmpl-")
        return CompletionResponse(
            generation, ChatFormatter(generation.id, generation.model), body.stream_options
        )

    @app.post("/v1/completions", **described(schemas.Completion, CompletionRequest, streams=True))
    async def completions(request: Request) -> Response:
        body = await read(request, CompletionRequest)
        generation = await generation_of(request, body, body.prompts(), "cmpl-")
        formatter = CompletionFormatter(generation.id, generation.model)
        if body.return_token_ids:
            prompts = await _prompt_token_ids(body, generation.client)
            formatter = TokenIdsFormatter(generation.id, generation.model, prompts, body.n)
        return CompletionResponse(generation, formatter, body.stream_options)

    @app.post("/v1/responses", **described(schemas.Response, ResponsesRequest, streams=True))
    async def create_response(request: Request) -> Response:
        body, stored = await read(request, ResponsesRequest), upstream.responses(request)
        if not (messages := body.chat(history := await stored.history(body))):
            raise KvbatonError("input is empty. Give a text, or a list of items.", param="input")
        await check_length(request, messages, body.chat_options(), body.token_trigger())
        generation = await generation_of(request, body, [messages], "resp_")
        save = stored.saver(history) if body.store else None
        return BlockResponse(
            generation, ResponsesFormatter(generation.id, generation.model, body.settings(), save)
        )

    @app.get("/v1/responses/{response_id}", **described(schemas.Response))
    async def retrieve_response(request: Request, response_id: str) -> Response:
        stored = upstream.responses(request)
        if request.query_params.get("stream") == "true":
            raise KvbatonError("A stored response cannot be streamed. Leave stream out.", param="stream")
        return Response(await stored.response(response_id), media_type="application/json")

    @app.delete("/v1/responses/{response_id}", **described(schemas.DeletedResponse))
    async def delete_response(request: Request, response_id: str) -> Response:
        await upstream.responses(request).delete(response_id)
        return JSONResponse(schemas.DeletedResponse(id=response_id, object="response", deleted=True))

    @app.post("/v1/messages", **described(schemas.Message, MessagesRequest, True, schemas.AnthropicError))
    async def create_message(request: Request) -> Response:
        body = await read(request, MessagesRequest)
        trigger = body.context_management.token_trigger(messages := body.chat())
        await check_length(request, messages, body.chat_options(), trigger)
        generation = await generation_of(request, body, [messages], "msg_")
        return BlockResponse(generation, MessagesFormatter(generation.id, generation.model))

    @app.post(
        "/v1/messages/count_tokens",
        **described(schemas.TokenCount, CountTokensRequest, error=schemas.AnthropicError),
    )
    async def count_tokens(request: Request) -> Response:
        body = await read(request, CountTokensRequest)
        tokens = await upstream.client(request).tokenize(body.chat(), **body.chat_options())
        return JSONResponse(schemas.TokenCount(input_tokens=len(tokens)))


async def _prompt_token_ids(body: CompletionRequest, client: RouterClient) -> list[list[int]]:
    prompts, total = [], 0
    for prompt in body.prompt:
        is_text, adds_special = isinstance(prompt, str), body.add_special_tokens is not False
        prompts.append(await client.tokenize(prompt, adds_special) if is_text else prompt)
        if (total := total + max(body.n, 1) * len(prompts[-1])) > limits.MAX_RETURNED_PROMPT_IDS:
            most = f"A reply may have {limits.MAX_RETURNED_PROMPT_IDS:,} prompt ids, counted for each choice."
            raise KvbatonError(f"{most} Send fewer prompts at a time.", param="return_token_ids")
    return prompts
