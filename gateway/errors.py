"""An error as an HTTP response, in the shape of the API that was called. It goes into the log line too."""

from starlette.responses import JSONResponse, Response
from starlette.types import Scope

from kvbaton.common.errors import Code, KvbatonError
from kvbaton.gateway.protocol import responses
from kvbaton.gateway.protocol.messages_api import reply


def error_response(error: KvbatonError, scope: Scope, status: int | None = None) -> Response:
    headers = {"Retry-After": str(error.retry_after)} if error.retry_after else {}
    if error.code.http_status in (409, 500):  # OpenAI's and Anthropic's clients would send the request again
        headers["x-should-retry"] = "false"
    if error.code is Code.UNAUTHENTICATED:
        headers["WWW-Authenticate"] = "Bearer"
    line = scope["log_line"]
    line.set_error(error)
    line.status = status = status or error.code.http_status
    if scope["path"].startswith("/v1/messages"):
        body = reply.error_body(error, status)
        body["request_id"] = scope["request_id"]
        return JSONResponse(body, status, headers)
    return JSONResponse(responses.error_body(error), status, headers)
