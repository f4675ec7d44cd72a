"""Shards and the transfer plan, over any model and any two layouts."""

from collections import Counter
from itertools import product

from hypothesis import given
from hypothesis import strategies as st

from kvbaton.common.model.families import parse_config
from kvbaton.engine.sharding import Layout, shards
from kvbaton.kvtransfer.plan import plan, slot_mapping


@st.composite
def two_groups(draw):
    layers, kv_heads, group = draw(st.integers(1, 9)), draw(st.integers(1, 8)), draw(st.integers(1, 7))
    sizes = {"vocab_size": 259, "hidden_size": 64, "intermediate_size": 104, "head_dim": 8}
    sizes |= {
        "num_hidden_layers": layers,
        "num_attention_heads": kv_heads * group,
        "num_key_value_heads": kv_heads,
    }
    kinds = st.lists(
        st.sampled_from(["full_attention", "sliding_attention"]), min_size=layers, max_size=layers
    )
    config = parse_config(
        {"model_type": "qwen2", "use_sliding_window": True, "layer_types": draw(kinds), **sizes}
    )
    layouts = st.builds(Layout, st.integers(1, kv_heads * group), st.integers(1, layers))
    return shards(config, draw(layouts)), shards(config, draw(layouts))


@given(two_groups())
def test_every_element_arrives_exactly_once_from_a_rank_that_holds_it(groups):
    held = [shard.cache.slices for shard in groups[0]]
    for target, part in product(groups[1], groups[0][0].config.cache.parts):
        sources = [slices[part.index] for slices in held]
        reads = plan(target.cache.slices[part.index], sources)
        arrived = Counter(
            (part.layers[i], head) for _, each in reads for i, head in product(each.layers, each.heads)
        )
        kv_heads = target.config.layers[0].mixer.cache_heads(target.tp)
        assert arrived == Counter(product(set(target.layers) & set(part.layers), kv_heads))
        assert all(kv_slice & sources[index] == kv_slice for index, kv_slice in reads)


@given(two_groups())
def test_each_layer_has_a_place_of_its_own_in_its_parts_pages_where_transfers_find_it(groups):
    for held in (shard.cache for shard in groups[0]):
        places = []
        for part, kv_slice in zip(held.spec.parts, held.slices, strict=True):
            tables = range(held.spec.pages_per_block)[held.spec.tables_of(part)]
            by_page = [(tables[page], place) for page, each in held.by_page(kv_slice) for place in each]
            assert by_page == [held.locate(part.layers[i]) for i in kv_slice.layers]
            places += by_page
        assert len(set(places)) == len(places)
        assert all(place < max(held.page_layers) for _, place in places)


@given(two_groups())
def test_shards_cover_the_model_once_and_each_query_head_keeps_its_kv_head(groups):
    layers = groups[0][0].config.layers
    mixer, mlp = layers[0].mixer, layers[0].feed_forward
    for local, count in [
        (lambda s: mixer.local_heads(s.tp), mixer.heads),
        (lambda s: mlp.matrices(s.tp)[0].rows, 104),
        (lambda s: s.vocabulary, 259),
    ]:
        held = Counter(cell for s in groups[0] for cell in product(s.layers, local(s)))
        assert held == Counter(product(range(len(layers)), range(count)))
    for tp in (shard.tp for shard in groups[0]):
        starts = mixer.head_starts(tp)
        read = [head for i, head in enumerate(mixer.cache_heads(tp)) for _ in range(*starts[i : i + 2])]
        assert read == [head // (mixer.heads // mixer.kv_heads) for head in mixer.local_heads(tp)]
    assert sum(shard.is_sampler for shard in groups[0]) == 1


@given(st.permutations(range(8)), st.sampled_from([16, 48, 128]), st.integers(0, 127), st.integers(1, 128))
def test_a_token_has_one_slot_in_any_block_size(blocks, size, start, stop):
    every_slot = [block * size + offset for block in blocks for offset in range(size)]
    assert (
        slot_mapping([blocks], size, range(start, max(start + 1, stop)))[:, 0].tolist()
        == every_slot[start : max(start + 1, stop)]
    )
