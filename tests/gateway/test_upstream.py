"""The gateway's calls to a router."""

import asyncio

import grpc
import pytest

from kvbaton import Code, KvbatonError
from kvbaton.gateway.upstream import RouterClient
from kvbaton.protos.v1 import router_pb2 as pb
from kvbaton.protos.v1.router_pb2_grpc import RouterServicer, add_RouterServicer_to_server


class BusyRouter(RouterServicer):
    """It answers nothing until it is released."""

    def __init__(self):
        self.released = asyncio.Event()

    async def Tokenize(self, request, context):
        await self.released.wait()
        return pb.TokenizeResponse(token_ids=[7])

    async def Detokenize(self, request, context):
        await self.released.wait()
        return pb.DetokenizeResponse(text="a")

    async def Status(self, request, context):
        await self.released.wait()


async def test_tokenizing_may_take_longer_than_a_status_call():
    server, router = grpc.aio.server(), BusyRouter()
    add_RouterServicer_to_server(router, server)
    port = server.add_insecure_port("127.0.0.1:0")
    await server.start()
    async with RouterClient(f"127.0.0.1:{port}", 0.1) as client:
        answers = asyncio.gather(client.tokenize("a"), client.detokenize([7]))
        for _ in range(2):
            with pytest.raises(KvbatonError) as caught:
                await client.status()
            assert caught.value.code == Code.DEADLINE_EXCEEDED
        router.released.set()
        assert await answers == [[7], "a"]
    await server.stop(None)
