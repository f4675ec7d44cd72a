"""A group's side of its ranks' streams."""

import asyncio

import numpy as np
import pytest

from kvbaton import KvbatonError
from kvbaton.common.credentials import Credentials
from kvbaton.engine.distributed.executor import RankProcess
from kvbaton.engine.distributed.rank_client import RankClient
from kvbaton.engine.distributed.remote_ranks import RemoteRanks
from kvbaton.protos.v1.rank_pb2 import Loaded
from kvbaton.protos.v1.transfer_pb2 import KvLocation
from tests.support.mesh import free_port


async def test_a_cancelled_pull_waits_for_its_rank_to_answer_or_to_be_lost():
    def start_pull():
        return asyncio.create_task(ranks.pull(KvLocation(), 0, range(1), np.zeros((1, 1), np.int32)))

    async def exited():
        return "was killed"

    client = RankClient("Rank 0", RankProcess(f"127.0.0.1:{free_port()}", "", exited), Credentials(), 10)
    ranks = RemoteRanks([(client, Loaded())], None)
    early = start_pull()
    for _ in range(3):
        assert not (await asyncio.wait([early], timeout=0.01))[0]
        early.cancel()
    with pytest.raises(KvbatonError, match="was killed"):
        await client.run([client])
    _, pending = await asyncio.wait([early, start_pull()], timeout=10)
    assert not pending
