"""The limits on a connection, on a real uvicorn. tests/faults/ has them on a whole gateway."""

import asyncio
import socket
from contextlib import ExitStack, suppress

import pytest
import uvicorn
from starlette.responses import Response

from kvbaton.common import limits
from kvbaton.gateway.connection import MAX_PIPELINED, Connections

GET = b"GET / HTTP/1.1\r\nHost: localhost\r\n\r\n"
LARGE = 32 << 20  # more than the kernel buffers


@pytest.fixture
async def connect():
    """connect(data) sends that on a new connection. The reply to /wait begins, and never ends."""

    async def app(scope, receive, send):
        if scope["path"] != "/wait":
            await Response("end".rjust(LARGE if scope["path"] == "/large" else 0))(scope, receive, send)
            return
        await send({"type": "http.response.start", "status": 200})
        while (await receive())["type"] != "http.disconnect":
            pass

    async def connect(data=b""):
        reader, writer = await asyncio.open_connection(*listener.getsockname())
        stack.callback(writer.close)
        writer.write(data)
        return reader, writer

    connections = Connections(app)
    server = uvicorn.Server(
        uvicorn.Config(connections, http=connections.protocol, lifespan="off", ws="none", log_config=None)
    )
    with socket.create_server(("127.0.0.1", 0)) as listener, ExitStack() as stack:
        serving = asyncio.create_task(server.serve([listener]))
        yield connect
        server.should_exit = True
        await connections.abort()
        await serving


async def rest_of(reader):
    with suppress(ConnectionError):
        return await reader.read()
    return b""


@pytest.mark.parametrize("requests_before", [0, 1])
async def test_headers_that_take_too_long_end_the_connection(connect, monkeypatch, requests_before):
    monkeypatch.setattr(limits, "UPLOAD_SECONDS", 0.3)
    reader, writer = await connect(GET * requests_before)
    for _ in range(requests_before):
        await reader.readuntil(b"end")
    writer.write(GET[:-2])
    assert await rest_of(reader) == b""


async def test_a_reply_that_is_read_slowly_outlasts_the_time_for_the_next_headers(connect, monkeypatch):
    monkeypatch.setattr(limits, "UPLOAD_SECONDS", 0.3)
    reader, _ = await connect(b"GET /large HTTP/1.1\r\nHost: localhost\r\n\r\n")
    await reader.readuntil(b"\r\n\r\n")
    idle, _ = await connect()
    await rest_of(idle)  # its time began later, so the other's is over too
    assert len(await rest_of(reader)) == LARGE


async def test_headers_that_are_too_large_get_the_reason(connect):
    reader, _ = await connect(
        b"GET / HTTP/1.1\r\nHost: localhost\r\nLong: ".ljust(limits.MAX_HEADER_BYTES + 1, b"a")
    )
    reply = await reader.read()
    assert (reply[:12], reply.endswith(b"headers are over 64 KiB.")) == (b"HTTP/1.1 400", True)


async def test_pipelined_requests_are_answered_up_to_the_limit(connect):
    reader, _ = await connect(GET * (1 + MAX_PIPELINED))
    for _ in range(1 + MAX_PIPELINED):
        assert (await reader.readuntil(b"end")).startswith(b"HTTP/1.1 200")
    reader, _ = await connect(GET * (2 + MAX_PIPELINED))
    assert await rest_of(reader) == b""


async def test_at_the_limit_an_idle_connection_makes_room_and_a_busy_one_does_not(connect, monkeypatch):
    monkeypatch.setattr(limits, "MAX_CONNECTIONS", 1)
    idle, _ = await connect(GET)
    await idle.readuntil(b"end")
    busy, _ = await connect(b"GET /wait HTTP/1.1\r\nHost: localhost\r\n\r\n")
    assert (await busy.readline(), await rest_of(idle)) == (b"HTTP/1.1 200 OK\r\n", b"")
    refused, _ = await connect()
    assert (await refused.readline()).startswith(b"HTTP/1.1 503")
