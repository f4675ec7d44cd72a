"""The contract of a back end: each native variant and each accelerator back end must match plain torch."""

import gc
import platform
import weakref
from dataclasses import replace

import numpy as np
import pytest
import torch

from kvbaton.common.model.rope import Rope
from kvbaton.engine.devices import host
from kvbaton.engine.kernels.native import library, variants
from kvbaton.engine.kernels.native.variants import VARIANTS
from kvbaton.engine.kernels.specs import (
    AttentionSpec,
    CacheShape,
    ExpertWeights,
    PageShape,
    QkNorm,
    RmsNorm,
    RouterSpec,
)
from kvbaton.engine.models.rope import cos_sin_table
from kvbaton.engine.step import LOGIT_ADJUSTMENT, SAMPLING_PARAMS
from tests.support.backends import (
    DEVICES,
    DTYPES,
    NATIVE,
    attend,
    batch_of,
    check_block_tables,
    ints,
    make_backend,
)

TOLERANCE = {torch.float32: 2e-5, torch.float16: 1e-4, torch.bfloat16: 2e-2}
reference = make_backend("torch")


@pytest.fixture(params=[*NATIVE, *DEVICES])
def backend(request):
    torch.manual_seed(0)
    return make_backend(request.param, threads=3)


def on_host(x):
    return x.cpu().float()


def test_every_variant_that_this_cpu_runs_was_built():
    flags = host.cpu_flags()
    if "amx_tile" in flags and not variants.request_amx():
        flags.remove("amx_tile")
    assert {name for name, needs in VARIANTS.items() if needs <= flags} == set(NATIVE)
    assert len(NATIVE) > (platform.machine() in ("x86_64", "aarch64"))


@pytest.mark.parametrize(
    ("name", "dtype"), [("sampling_params", SAMPLING_PARAMS), ("logit_adjustment", LOGIT_ADJUSTMENT)]
)
def test_a_step_s_records_are_the_header_s_structures(name, dtype):
    library.load(NATIVE[0])
    types = {"double": "f8", "float": "f4", "int64_t": "i8", "int32_t": "i4"}
    fields = [(field, types[each.type.cname]) for field, each in library.ffi.typeof(name).fields]
    assert dtype == np.dtype(fields, align=True)


def test_a_back_end_can_be_collected_while_cffi_holds_its_lock():
    library.load.cache_clear()  # so that nothing has been looked up in it
    graph_runner = make_backend(NATIVE[0]).graph_runner
    arena = weakref.ref(graph_runner.arena)
    with library.ffi._lock:
        del graph_runner
        gc.collect()
    assert arena() is None


@pytest.mark.parametrize(
    ("vendor", "more_flags", "fastest"),
    [
        ("AuthenticAMD", "avx512_fp16", "avx512_bf16"),
        ("GenuineIntel", "", "avx512_bf16"),
        ("GenuineIntel", "avx512_fp16", "avx512_vnni"),
    ],
)
def test_the_bf16_variant_is_not_chosen_where_it_is_slow(monkeypatch, vendor, more_flags, fastest):
    fields = {"vendor_id": vendor, "flags": " ".join([*VARIANTS["avx512_bf16"], more_flags])}
    monkeypatch.setattr(host, "cpu_field", lambda name, *_: fields.get(name, ""))
    monkeypatch.setattr(variants, "built_variants", lambda: list(VARIANTS))
    assert variants.choose_kernels("auto") == fastest


@pytest.mark.parametrize(
    ("implementer", "features", "usable"),
    [
        ("0x41", "fp asimd", ["neon"]),
        ("0x41", "fp asimd atomics asimdrdm asimddp", ["neon_dotprod", "neon"]),
        ("0x41", "fp asimd atomics asimdrdm asimddp bf16", ["neon_bf16", "neon_dotprod", "neon"]),
        ("0x61", "fp asimd atomics asimdrdm asimddp bf16", ["neon_dotprod", "neon", "neon_bf16"]),
    ],
)
def test_an_arm_cpu_s_variants_follow_its_features(monkeypatch, implementer, features, usable):
    monkeypatch.setattr(host, "read", lambda _: f"Features\t: {features}\nCPU implementer\t: {implementer}\n")
    monkeypatch.setattr(variants, "built_variants", lambda: list(VARIANTS))
    assert variants.usable_variants() == [*usable, "portable"]


@pytest.mark.parametrize(("granted", "fastest"), [(True, "amx"), (False, "avx512_vnni")])
def test_amx_is_chosen_only_if_linux_grants_it(monkeypatch, granted, fastest):
    fields = {"vendor_id": "GenuineIntel", "flags": " ".join([*VARIANTS["amx"], "avx512_fp16"])}
    monkeypatch.setattr(host, "cpu_field", lambda name, *_: fields.get(name, ""))
    monkeypatch.setattr(variants, "built_variants", lambda: list(VARIANTS))
    monkeypatch.setattr(variants, "request_amx", lambda: granted)
    assert variants.choose_kernels("auto") == fastest


@pytest.mark.parametrize("variant", NATIVE)
def test_a_row_has_the_same_product_in_a_batch_of_any_size(variant):
    matrix = make_backend(variant, 2).matrix(torch.randn(100, 1300).bfloat16())
    whole = matrix.project(x := torch.randn(300, 1300)).clone()
    for rows in (1, 7, 16, 17, 32, 33, 49, 264):
        assert torch.equal(matrix.project(x[-rows:].clone()), whole[-rows:])


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    ("rows", "inputs", "outputs"), [(1, 64, 64), (5, 33, 259), (13, 2100, 70), (550, 96, 200)]
)
def test_matrix_products(backend, dtype, rows, inputs, outputs):
    gate, up = (torch.randn(outputs, inputs).mul(inputs**-0.5).to(dtype) for _ in range(2))
    x, bias, residual = torch.randn(rows, inputs), torch.randn(outputs), torch.randn(rows, outputs)
    norm = RmsNorm(torch.rand(inputs) + 0.5, 1e-5)
    # With float16 weights, the native kernels keep activations in float32. Accelerators round them.
    rounds = dtype == torch.float16 and not backend.name.startswith("native")
    tolerance, device_x = 2e-3 if rounds else TOLERANCE[dtype], backend.upload(x)

    def assert_close(actual, expected):
        atol = tolerance * float(expected.abs().max())
        torch.testing.assert_close(on_host(actual), expected, atol=atol, rtol=0)

    ours, plain = backend.matrix(gate, bias), reference.matrix(gate.float(), bias)
    assert_close(ours.project(device_x), plain.project(x))
    assert_close(ours.project(device_x, norm), plain.project(x, norm))
    assert_close(ours.add_to(backend.upload(residual.clone()), device_x), plain.add_to(residual, x))
    ours, plain = backend.activated_matrix([gate, up]), reference.activated_matrix([gate.float(), up.float()])
    assert_close(ours.project(device_x, norm), plain.project(x, norm))


@pytest.mark.parametrize("variant", NATIVE)
@pytest.mark.parametrize(("quantization", "error"), [("none", 1e-5), ("int8", 0.02), ("w4a8", 0.2)])
@pytest.mark.parametrize(("rows", "count", "top_k"), [(1, 70, 9), (600, 3, 2)])
def test_experts(variant, quantization, error, rows, count, top_k):
    torch.manual_seed(0)
    router = RouterSpec(RmsNorm(torch.rand(100) + 0.5, 1e-5), torch.randn(count, 100) / 9, top_k, rows > 1)
    experts = [ExpertWeights([*torch.randn(2, 70, 100) / 9], torch.randn(100, 70)) for _ in range(count)]
    ours, plain = (
        b.experts(router, experts, "silu") for b in (make_backend(variant, 3, quantization), reference)
    )
    expected = plain.project(x := torch.randn(rows, 100))
    assert (ours.project(x) - expected).norm() < error * expected.norm()
    assert ours.project(x * torch.nan).shape == x.shape  # it still picks experts that exist


@pytest.mark.parametrize("top_groups", [3, 7])
def test_latent_experts_with_sigmoid_scores_and_no_gate(backend, top_groups):
    torch.manual_seed(0)
    norm, x, into = RmsNorm(torch.rand(60) + 0.5, 1e-5), torch.randn(3, 60), torch.randn(24, 60) / 9
    router = RouterSpec(
        norm, torch.randn(35, 60) / 9, 4, top_groups == 3, 2.5, torch.randn(35) - 1, 7, top_groups
    )
    experts = [ExpertWeights([torch.randn(20, 24) / 5], torch.randn(24, 20) / 5) for _ in range(35)]
    ours, plain = (b.experts(router, experts, "relu2", b.matrix(into)) for b in (backend, reference))
    expected, x[0] = plain.project(x)[1:], torch.nan  # as a row of padding may be
    torch.testing.assert_close(on_host(ours.project(backend.upload(x)))[1:], expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("rows", [1, 18])
def test_experts_with_biases_a_clamped_activation_and_a_router_s_own_scales(backend, rows):
    norm, own_norm = (RmsNorm(torch.rand(60) + 0.5, 1e-5) for _ in range(2))
    router = RouterSpec(norm, torch.randn(5, 60) / 9, 2, True, logit_bias=torch.randn(5), own_norm=own_norm)
    router, x = replace(router, expert_scales=torch.rand(5) + 0.5), torch.randn(rows, 60)
    experts = [
        ExpertWeights(
            [*torch.randn(2, 70, 60) / 2], torch.randn(60, 70) / 99, 4 * torch.randn(140), torch.randn(60)
        )
        for _ in range(5)
    ]
    ours, plain = (b.experts(router, experts, "swigluoai") for b in (backend, reference))
    torch.testing.assert_close(
        on_host(ours.project(backend.upload(x))), plain.project(x), atol=1e-4, rtol=1e-4
    )


def test_joined_columns_a_gate_with_an_activation_and_a_soft_cap(backend):
    a, b = 9 * torch.randn(20, 37), torch.randn(20, 50)
    joined = backend.join_columns("", (backend.upload(a), range(30, 37)), (backend.upload(b), range(2, 32)))
    expected = torch.cat([a[:, 30:], b[:, 2:32]], 1)
    assert torch.equal(on_host(joined), expected)
    gated = backend.gate(joined, backend.upload(a), "gelu_pytorch_tanh")
    expected *= torch.nn.functional.gelu(a, approximate="tanh")
    torch.testing.assert_close(on_host(gated), expected)
    torch.testing.assert_close(on_host(backend.soft_cap(gated, 30)), 30 * (expected / 30).tanh())


@pytest.mark.parametrize("rows", [1, 18])
def test_ranks_with_whole_experts_add_up_to_the_mixture(backend, rows):
    """With one row, at least one of the three ranks has no chosen expert."""
    router = RouterSpec(RmsNorm(torch.rand(60) + 0.5, 1e-5), torch.randn(5, 60) / 9, 2, True)
    experts = [ExpertWeights([*torch.randn(2, 20, 60) / 9], torch.randn(60, 20) / 5) for _ in range(5)]
    x, total = torch.randn(rows, 60), 0
    for first in (0, 2, 4):
        rank = backend.experts(replace(router, first_expert=first), experts[first : first + 2], "silu")
        total += on_host(rank.project(backend.upload(x)))
    expected = reference.experts(router, experts, "silu").project(x)
    torch.testing.assert_close(total, expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("copied_keys", [0, 6, 18])
def test_a_rank_s_part_of_a_norm_over_all_heads(backend, copied_keys):
    qkv, weight = torch.randn(20, 42 + 18 + 18), torch.rand(42 + 18) + 0.5
    norm = QkNorm(RmsNorm(weight, 0.1), 42, 18, copied_keys, 96, 24)
    (q, k, v), uploaded = qkv.split([42, 18, 18], 1), backend.upload(qkv.clone())
    own = torch.stack([q.square().sum(1) / 96, k[:, copied_keys:].square().sum(1) / 24], 1)
    torch.testing.assert_close(on_host(backend.qk_mean_squares(uploaded, norm)), own)
    of_q, of_k = (whole := own + torch.rand(20, 2)).add(0.1).sqrt().split(1, 1)
    expected = torch.cat([torch.cat([q / of_q, k / of_k], 1) * weight, v], 1)
    torch.testing.assert_close(on_host(backend.normalize_qk(uploaded, backend.upload(whole), norm)), expected)


def test_the_activation_is_correct_for_extreme_inputs(backend):
    x = torch.tensor([[-1e30], [-200.0], [-87.5], [0.0], [88.5], [1e18]])
    ours, plain = (
        on_host(b.activated_matrix([torch.ones(1, 1), torch.ones(1, 1)]).project(b.upload(x)))
        for b in (backend, reference)
    )
    torch.testing.assert_close(ours[1:], plain[1:])
    assert ours.isfinite().all()


def test_an_unknown_activation_is_an_error(backend):
    with pytest.raises(Exception, match="relu"):  # Triton raises an error of its own
        backend.activated_matrix([*torch.ones(2, 1, 1)], "relu").project(backend.upload(torch.ones(1, 1)))


@pytest.mark.parametrize(
    ("name", "operation"),
    [
        ("mul", lambda x: x * 2),
        ("tanh_", torch.Tensor.tanh_),
        ("__getitem__", lambda x: x[:, [1, 0]]),
        ("item", lambda x: x[0, 0].item()),
    ],
)
def test_a_torch_operation_in_a_recorded_layer_is_an_error(name, operation):
    backend, batch, x = make_backend(NATIVE[0]), batch_of([(0, 1, [0])], 16), torch.ones(1, 2)
    with pytest.raises(RuntimeError, match=f"recorded layer used torch's `{name}`"):
        backend.compile(lambda x, _: operation(backend.scale(x, 2)))(x, batch)
    assert backend.scale(x, 3).tolist() == [[3, 3]]  # it is no longer recording
    assert backend.compile(lambda x, _: backend.scale(x.view(-1, 2), 4))(x, batch).tolist() == [[4, 4]]


@pytest.mark.parametrize("dtype", DTYPES)
def test_lookup(backend, dtype):
    table, tokens = torch.randn(259, 35).to(dtype), ints([0, 258, 64, -1, 259, 63])
    assert torch.equal(on_host(backend.matrix(table).lookup(tokens)), reference.matrix(table).lookup(tokens))


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    ("head_starts", "head_size", "block_size", "window", "normed"),
    [
        ((0, 3, 6, 9), 64, 16, None, False),
        ((0, 1, 2), 8, 32, 24, False),
        ((0, 7), 128, 48, 100, True),
        ((0, 2, 3), 80, 128, None, True),
    ],
)
def test_attention(backend, dtype, head_starts, head_size, block_size, window, normed):
    heads, per_sequence = len(head_starts) - 1, -(-330 // block_size)
    norms = [RmsNorm(torch.rand(head_size) + 0.5, 1e-6) for _ in range(2)] if normed else []
    attention = AttentionSpec(1, head_starts, cos_sin_table(Rope(), head_size, 330), window, *norms)
    shape = CacheShape(
        (PageShape(2, heads, head_size, 2, head_starts[1]),), 3 * per_sequence * block_size, dtype, block_size
    )
    ours, plain = backend.kv_cache(shape), reference.kv_cache(shape)
    tables = torch.randperm(3 * per_sequence).view(3, -1).tolist()
    for step in [[(0, 200), (0, 1), (0, 17)], [(200, 129), (1, 1), (17, 47)], [(329, 1), (2, 1), (64, 1)]]:
        batch = batch_of([(*chunk, table) for chunk, table in zip(step, tables, strict=True)], block_size)
        qkv = torch.randn(int(batch.row_starts[-1]), (head_starts[-1] + 2 * heads) * head_size)
        # In float16, one element of K that rounds the other way differs by a part in a thousand.
        atol = {torch.float32: 1e-5, torch.float16: 2e-3, torch.bfloat16: 4e-2}[dtype]
        expected = plain.attend(qkv, attention, batch)
        torch.testing.assert_close(attend(backend, ours, qkv, attention, batch), expected, atol=atol, rtol=0)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("backend", ["torch", *NATIVE, *DEVICES], indirect=True)
def test_a_layer_uses_its_own_table_and_no_block_before_its_window(backend, dtype):
    check_block_tables(backend, backend.kv_cache, dtype)


@pytest.mark.parametrize("dtype", DTYPES)
def test_the_cache_stores_values_as_torch_rounds_them(backend, dtype):
    cache = backend.kv_cache(CacheShape((PageShape(1, 1, 64),), 64, dtype, 64))
    qkv = torch.randn(64, 192) * 10.0 ** torch.randint(-9, 4, (64, 192))
    values = qkv[:, 128:].to(dtype, copy=True)
    attend(
        backend,
        cache,
        qkv,
        AttentionSpec(0, (0, 1), cos_sin_table(Rope(), 64, 64), None),
        batch_of([(0, 64, [0])], 64),
    )
    wire = torch.empty(1, 2, 64, 1, 64, dtype=dtype)
    cache.read(ints(range(64)), range(1), range(1), wire)
    assert torch.equal(wire[0, 1, :, 0], values)


@pytest.mark.parametrize("dtype", DTYPES)
def test_an_overflow_does_not_affect_the_next_user_of_a_block(backend, dtype):
    attention = AttentionSpec(0, (0, 1), cos_sin_table(Rope(), 16, 16), None)
    used, fresh = (backend.kv_cache(CacheShape((PageShape(1, 1, 16),), 16, dtype)) for _ in range(2))
    attend(
        backend,
        used,
        torch.tensor([torch.inf, torch.nan, -3e38]).repeat(16, 16),
        attention,
        batch_of([(0, 16, [0])], 16),
    )
    qkv, batch = torch.randn(3, 48), batch_of([(0, 3, [0])], 16)
    assert torch.equal(*(attend(backend, cache, qkv, attention, batch) for cache in (used, fresh)))


@pytest.mark.parametrize("dtype", DTYPES)
def test_kv_is_written_and_read_in_the_wire_layout(backend, dtype):
    shape = CacheShape((PageShape(3, 4, 10),), 1040, dtype)
    slots = ints([*range(3, 50), *(50 + torch.randperm(990)[:43]).tolist()])
    wire = torch.randn(3, 2, 90, 4, 10).to(dtype)
    for cache in (backend.kv_cache(shape), reference.kv_cache(shape)):
        cache.write(slots, range(3), range(4), wire)
        part = torch.empty(2, 2, 7, 2, 10, dtype=dtype)
        cache.read(slots[5:12], range(1, 3), range(1, 3), part)
        assert torch.equal(part, wire[1:3, :, 5:12, 1:3])
        cache.write(slots[5:12], range(1, 3), range(1, 3), -part)  # a partial write must not change the rest
        expected, whole = wire.clone(), torch.empty_like(wire)
        expected[1:3, :, 5:12, 1:3] *= -1
        cache.read(slots, range(3), range(4), whole)
        assert torch.equal(whole, expected)
