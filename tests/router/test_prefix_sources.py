import random

import pytest

from kvbaton.common.block_hash import extend_hashes, for_block_size
from kvbaton.engine.core.load_meter import LoadMeter
from kvbaton.protos.v1.types_pb2 import GroupInfo
from kvbaton.router.workers.group import WorkerGroup
from tests.support.engine import ONE_PART, new_scheduler


def group(weights="w", quantization="none", **info):
    defaults = {"dtype": "bfloat16", "kv_dtype": "bfloat16", "adapters": {"a": "1"}}
    fingerprint = {"weights": weights, "quantization": quantization}
    return WorkerGroup(GroupInfo(fingerprint=fingerprint, **defaults | info), ONE_PART, "")


@pytest.mark.parametrize("block_size", [16, 48, 128])
def test_a_block_has_the_hash_of_its_last_unit_however_it_is_extended(block_size):
    tokens, hashes = random.Random(0).choices(range(1000), k=500), []
    for length in range(0, 501, 25):
        extend_hashes(hashes, tokens[:length], block_size, "salt", "adapter")
        assert hashes == for_block_size(extend_hashes([], tokens[:length], 16, "salt", "adapter"), block_size)
    assert len(hashes) == 500 // block_size


@pytest.mark.parametrize(
    ("puller", "source", "allowed"),
    [
        ({}, {}, True),
        ({}, {"kv_dtype": "float32"}, True),
        ({"kv_dtype": "fp8"}, {}, True),
        ({}, {"kv_dtype": "fp8"}, False),
        ({}, {"kv_dtype": "float16"}, False),
        ({"dtype": "float32"}, {}, False),
        ({}, {"weights": "new"}, False),
        ({}, {"quantization": "int8"}, False),
        ({}, {"adapters": {"a": "2"}}, False),
    ],
)
def test_a_prefix_comes_only_from_the_same_weights_at_no_lower_precision(puller, source, allowed):
    assert group(**puller).may_pull_from(group(**source), "a") == allowed


@pytest.mark.parametrize(
    ("handed", "served"),
    [
        (["float32"], ["float32", "bfloat16", "float16", "fp8"]),
        (["bfloat16", "float32"], ["bfloat16", "fp8"]),
        (["bfloat16", "float16"], ["fp8"]),
        (["fp8", "bfloat16"], ["fp8"]),
    ],
)
def test_a_pool_is_only_as_precise_as_what_it_was_handed(handed, served):
    meter, source = LoadMeter(new_scheduler(1, 16, 1, 1)), group(kv_dtype="float32")
    for dtype in handed:
        meter.observe_kv_dtype(dtype, "float32")
    source.load = meter.read(0)
    pullers = ["float32", "bfloat16", "float16", "fp8"]
    assert [each for each in pullers if group(kv_dtype=each).may_pull_from(source, "")] == served
