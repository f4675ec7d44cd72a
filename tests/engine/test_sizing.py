import math

import pytest

from kvbaton import KvbatonError
from kvbaton.common.model.families import parse_config
from kvbaton.common.model.files import ModelFiles
from kvbaton.common.settings import EngineSettings, WorkerSettings
from kvbaton.engine.devices.detect import this_host
from kvbaton.engine.planning.pool_room import PoolRoom
from kvbaton.engine.planning.sizing import PROCESS_BYTES, USUAL_ROPE_BYTES, plan_sizes, rank_needs
from kvbaton.launch.partition import weight_copies
from tests.support.engine import new_scheduler, new_sequence
from tests.support.shapes import config_json, write_shape

GIB = 2**30
LLAMA_8B = parse_config(
    {"model_type": "llama", "vocab_size": 128256, "hidden_size": 4096, "intermediate_size": 14336}
    | {"num_hidden_layers": 32, "num_attention_heads": 32, "num_key_value_heads": 8}
    | {"max_position_embeddings": 131072, "torch_dtype": "bfloat16"}
)
GEMMA_1B = parse_config(  # 4 layers with full attention, and 22 with a window
    {"model_type": "gemma3_text", "hidden_size": 1152, "intermediate_size": 6912, "num_hidden_layers": 26}
    | {"num_attention_heads": 4, "num_key_value_heads": 1, "sliding_window": 512}
    | {"max_position_embeddings": 32768, "torch_dtype": "bfloat16"}
)
QWEN_9B = parse_config(config_json("9B"))  # 8 layers with attention, and 24 with state
STATE_BYTES = 24 * 32 * (128 * 128 + 3 * 3 * 128) * 4  # a head has a matrix, and three tokens' q, k and v


def hybrid_sizes(memory=64 * GIB, **settings):
    return plan_sizes(QWEN_9B, EngineSettings(model="m", **settings), memory)


def sizes(spare, **settings):
    memory = 2 * LLAMA_8B.parameters + PROCESS_BYTES + spare
    return plan_sizes(LLAMA_8B, EngineSettings(model="m", **settings), memory)


def test_the_kv_pool_takes_its_fraction_of_the_memory_left_after_the_weights():
    assert round(LLAMA_8B.parameters / 1e9, 2) == 8.03
    assert (sizes(8 * GIB).num_blocks, sizes(8 * GIB).max_model_len) == (2048, 32768)  # 128 KiB a token
    assert sizes(8 * GIB, kv_dtype="float32", block_size=32).num_blocks == 512
    assert sizes(8 * GIB, kv_dtype="fp8").num_blocks == 4096


def test_whole_experts_count_on_the_ranks_that_hold_them(tiny):
    config, expert = ModelFiles.open(str(tiny("minimax_m2"))).config, 5 * 3 * 64 * 104 * 4  # in five layers

    def weights(**settings):
        return [rank.weights[0] for rank in rank_needs(config, EngineSettings(model="m", **settings))]

    more = [
        whole - sliced
        for whole, sliced in zip(weights(tp=2, expert_parallel=True), weights(tp=2), strict=True)
    ]
    assert more == [expert / 2, -expert / 2]  # 4 and 3 of the 7, in place of 3.5
    with pytest.raises(KvbatonError, match=r"7 experts\. Lower --tp, or leave out --expert-parallel"):
        weights(tp=8, expert_parallel=True)


def test_pools_share_weights_only_if_they_divide_the_experts_alike(tiny):
    config, node = ModelFiles.open(str(tiny("minimax_m2"))).config, this_host()
    for tp in (1, 2):
        groups = (WorkerSettings(model="m", tp=tp, cores="0", expert_parallel=each) for each in (False, True))
        sliced, whole = (weight_copies(group, config, node).keys() for group in groups)
        assert len(sliced & whole) == (tp == 1)


def test_with_windows_the_longest_sequence_is_the_one_whose_pages_fill_the_pool():
    planned, cache = plan_sizes(GEMMA_1B, EngineSettings(model="m", kv_blocks=200), 8 * GIB), GEMMA_1B.cache
    fitting, beyond = (cache.most_pages(planned.max_model_len + more, 16, 256) for more in (0, 1))
    assert fitting <= 200 * cache.pages_per_block < beyond
    assert planned.max_model_len > 4 * 200 * 16


def test_with_windows_a_context_fits_in_less_than_the_kv_of_all_its_tokens():
    (rank,) = rank_needs(GEMMA_1B, settings := EngineSettings(model="m", max_model_len=32768))
    assert 26 * 1024 <= rank.block / 16 <= 1.1 * 26 * 1024
    memory = sum(rank.weights) + PROCESS_BYTES + 32768 * 26 * 1024 // 2  # of which the pool gets half
    assert plan_sizes(GEMMA_1B, settings, memory).max_model_len == 32768


def test_quantized_weights_are_counted_with_their_scales():
    def gigabytes(quantization):
        (rank,) = rank_needs(LLAMA_8B, EngineSettings(model="m", quantization=quantization))
        return round(sum(rank.weights) / 1e9, 1)

    assert list(map(gigabytes, ["none", "int8", "w8a8", "int4", "w4a8"])) == [16.1, 8.0, 8.3, 5.0, 5.0]


def test_the_draft_model_counts_on_the_rank_that_samples(tiny):
    settings = EngineSettings(model="m", tp=2, pp=2)
    without, both = (
        rank_needs(LLAMA_8B, s) for s in (settings, settings.model_copy(update={"draft_model": str(tiny())}))
    )
    assert [len(rank.weights) for rank in both] == [1, 1, 2, 1]
    assert [b.block - a.block for a, b in zip(without, both, strict=True)] == [0, 0, 16 * 5 * 2 * 16 * 2, 0]


@pytest.mark.parametrize(
    ("spare", "settings", "message"),
    [
        (-GIB, {}, r"needs 15\.3 GiB before any KV.*has 14\.3 GiB"),
        (GIB, {"kv_blocks": 1000}, "at most 512 blocks"),
        (GIB, {"max_model_len": 5000}, "pool of 4096 tokens"),
        (GIB, {"max_model_len": 200_000}, "more than this model's 131072"),
    ],
)
def test_sizes_that_do_not_fit_are_refused_with_the_numbers(spare, settings, message):
    with pytest.raises(KvbatonError, match=message):
        sizes(spare, **settings)


def test_a_step_that_does_not_fit_names_its_flag():
    with pytest.raises(KvbatonError, match=r"A step takes 9\.0 GiB, .* --max-batch-tokens"):
        plan_sizes(LLAMA_8B, EngineSettings(model="m"), 22 * GIB, "cuda", 9 * GIB)


def test_xla_s_cpu_device_has_a_small_pool_unless_more_is_asked_for():
    def pool_mib(**flags):
        sizes = plan_sizes(LLAMA_8B, EngineSettings(model="m", device="xla", **flags), 64 << 30)
        return sizes.num_blocks * 2

    assert (pool_mib(), pool_mib(max_model_len=4096)) == (256, 512)
    assert pool_mib(kv_memory_fraction=0.5) > 20_000


@pytest.mark.parametrize(
    ("flags", "blocks"),
    [
        ({}, 105),
        ({"kv_dtype": "fp8"}, 207),  # the state stays in float32
        ({"block_size": 64}, 27),
        ({"tp": 2, "pp": 2}, 105),
        ({"tp": 8}, 54),  # two ranks have each KV head, but no state is held twice
        ({"pp": 16}, 105),  # half of the stages have no KV
    ],
)
def test_a_state_takes_blocks_of_the_kv_pool(flags, blocks):
    ranks, planned = rank_needs(QWEN_9B, EngineSettings(model="m", **flags)), hybrid_sizes(**flags)
    assert PoolRoom.of(QWEN_9B.cache, planned).state_blocks == blocks
    assert sum(rank.state for rank in ranks) == STATE_BYTES
    assert all(rank.state <= blocks * rank.block for rank in ranks)


def test_a_state_has_pages_enough_for_the_draft_model_s_too(tmp_path):
    flags = {"tp": 8, "draft_model": str(write_shape(tmp_path, "0.8B"))}
    assert (hybrid_sizes(tp=8).state_pages, hybrid_sizes(**flags).state_pages) == (54, 105)
    with pytest.raises(KvbatonError, match="from 211 to"):
        hybrid_sizes(kv_blocks=210, **flags)


@pytest.mark.parametrize(
    ("flags", "least"), [({}, 211), ({"kv_dtype": "fp8"}, 415), ({"tp": 8, "pp": 2}, 109)]
)
def test_a_pool_too_small_for_one_sequence_and_its_state_is_refused(flags, least):
    assert hybrid_sizes(kv_blocks=least, **flags).max_model_len == 16
    with pytest.raises(
        KvbatonError, match=f"too small for one sequence.* from {least} to .* Raise --kv-blocks"
    ):
        hybrid_sizes(kv_blocks=least - 1, **flags)


def test_memory_that_leaves_room_for_kv_but_not_for_a_state_is_refused():
    memory = 2 * QWEN_9B.parameters + PROCESS_BYTES + 3 * STATE_BYTES
    memory += 262144 * 256 * 4 - USUAL_ROPE_BYTES
    with pytest.raises(KvbatonError, match=r"too small for one sequence.* Raise --kv-memory-fraction"):
        hybrid_sizes(memory)
    assert hybrid_sizes(memory, kv_memory_fraction=0.9).max_model_len > 1000


@pytest.mark.parametrize(("blocks", "tokens"), [(211, 16), (316, 16), (317, 16), (3000, 16), (3000, 800)])
def test_a_pool_runs_as_many_sequences_as_it_is_said_to(blocks, tokens):
    planned = hybrid_sizes(kv_blocks=blocks)
    kv = new_scheduler(blocks, 16, 256, 64, QWEN_9B.cache.with_state_pages(planned.state_pages)).kv
    started = sum(kv.allocate(new_sequence([number] * tokens)) is not None for number in range(64))
    assert started == math.floor(PoolRoom.of(QWEN_9B.cache, planned).sequences(tokens))
