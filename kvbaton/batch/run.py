"""Sends a batch's requests to the gateway, a few at a time."""

import asyncio
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import aiohttp
from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress

from kvbaton.batch.files import Json, Line, Results, open_results, read_lines
from kvbaton.common.errors import Code, KvbatonError, first_cause

LOW_PRIORITY = 1000  # other requests have 0, unless they say otherwise
RETRY_SECONDS = 1


@dataclass(frozen=True)
class Server:
    url: str
    api_key: str | None
    retry_timeout: float  # seconds

    @property
    def root(self) -> str:
        return (self.url if "://" in self.url else f"http://{self.url}").rstrip("/").removesuffix("/v1")


class Outcome(NamedTuple):
    failed: int  # lines
    summary: str


async def run_batch(input_path: Path, output_path: Path, server: Server, concurrency: int) -> Outcome:
    """Runs the requests that have not succeeded yet."""
    try:
        with input_path.open("rb") as requests, open_results(output_path) as results:
            ids = {line.id for line in read_lines(requests)}
            done_before = len(ids & results.succeeded)
            pending = (line for line in read_lines(requests) if line.id not in results.succeeded)
            columns = (*Progress.get_default_columns(), MofNCompleteColumn())
            with Progress(*columns, console=Console(stderr=True)) as progress:
                progress.add_task("Requests", total=len(ids), completed=done_before)
                await _send_all(pending, results, server, concurrency, progress)
    except OSError as error:
        raise KvbatonError(
            f"{error.filename or 'A file'} cannot be used: {error.strerror or error}."
        ) from None
    failed, stale = len(ids - results.succeeded), len(results.succeeded - ids)
    summary = f"{len(ids) - failed} succeeded and {failed} failed. The results are in {output_path}."
    summary += f" An earlier run had done {done_before} of them." * bool(done_before)
    summary += f" It also has {stale} results of lines that are not in the input now." * bool(stale)
    return Outcome(failed, summary + " The same command tries the failed lines again." * bool(failed))


async def _send_all(
    lines: Iterator[Line], results: Results, server: Server, concurrency: int, progress: Progress
) -> None:
    async def work() -> None:
        for line in lines:
            if line.problem:
                results.add(
                    line, None, {"code": "invalid_line", "message": f"Line {line.number}: {line.problem}"}
                )
            else:
                response = await _send(session, server, line)
                results.add(line, response, _error_of(response))
            progress.advance(progress.task_ids[0])

    async with aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(limit=0),
        timeout=aiohttp.ClientTimeout(sock_connect=10),  # a request of low priority may wait for long
        headers={"Authorization": f"Bearer {server.api_key}"} if server.api_key else None,
    ) as session:
        try:
            async with asyncio.TaskGroup() as tasks:
                for _ in range(concurrency):
                    tasks.create_task(work())
        except ExceptionGroup as errors:
            raise first_cause(errors) from None


async def _send(session: aiohttp.ClientSession, server: Server, line: Line) -> Json:
    """Raises if the fault is not the request's, so that a later run sends the request again."""
    defaults = {"priority": LOW_PRIORITY} | ({"store": False} if line.url == "/v1/responses" else {})
    given = {name: value for name, value in (line.body or {}).items() if value is not None}
    body, unavailable_since = defaults | given | {"stream": False}, None
    while True:
        pause, status = RETRY_SECONDS, 0
        try:
            async with session.post(server.root + line.url, json=body) as reply:
                pause = int(after) if (after := reply.headers.get("retry-after", "")).isdecimal() else pause
                response = {"status_code": reply.status, "request_id": reply.headers.get("x-request-id")}
                response["body"], status = await reply.json(), reply.status
                cause = (_error_of(response) or {}).get("message", "")
        except aiohttp.ClientError as error:
            cause = f"{error}. Check --url, or start `kvbaton serve`."
        if status in (401, 403):
            raise KvbatonError(f"{cause} Give --api-key.", Code.UNAUTHENTICATED)
        if status not in (0, 429, 502, 503, 504):
            return response
        # A server that refuses because it is busy is waited for without limit.
        unavailable_since = None if status == 429 else unavailable_since or time.monotonic()
        if unavailable_since and time.monotonic() - unavailable_since >= server.retry_timeout:
            message = f"No answer from {server.root}: {cause} The same command goes on from here."
            raise KvbatonError(message, Code.UNAVAILABLE)
        await asyncio.sleep(pause)


def _error_of(response: Json) -> Json | None:
    match response:
        case {"status_code": 200}:
            return None
        case {"body": {"error": {"message": message} as error}}:
            return {"code": error.get("code") or error.get("type"), "message": message}
    return {"code": "server_error", "message": f"The status is {response['status_code']}."}
