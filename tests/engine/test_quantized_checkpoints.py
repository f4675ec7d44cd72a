"""Checkpoints in AWQ's, GPTQ's, FP8's, gpt-oss's, ModelOpt's and compressed-tensors' formats."""

import json

import pytest
import torch
from safetensors.torch import save_file

from kvbaton.common.errors import KvbatonError
from kvbaton.common.model.families import parse_config
from kvbaton.common.model.files import ModelFiles
from kvbaton.common.model.matrices import MatrixSlice
from kvbaton.common.model.quantized import parse_quantization
from kvbaton.common.settings import EngineSettings
from kvbaton.engine.kernels.weights import take_rows, widen
from kvbaton.engine.models.checkpoint import Checkpoint, StackEntry
from kvbaton.engine.models.quantized import QuantizedReader, is_quantized
from kvbaton.engine.planning.sizing import note_on_widening, rank_needs
from tests.support.backends import DEVICES, NATIVE, OfflineEngine, ints, make_backend
from tests.support.quantized import (
    assert_integer_parity,
    pack_awq,
    pack_gptq,
    random_mxfp4_stack,
    read_weights,
    write_compressed,
    write_copy,
    write_fp8,
    write_grouped,
    write_model_opt,
)
from tests.support.tiny import assert_parity

AWQ = {"quant_method": "awq", "bits": 4, "group_size": 32, "version": "GEMM", "zero_point": True}
GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 32, "desc_act": True}
SIZES = {"intermediate_size": 128, "num_hidden_layers": 2}
# The parts of fused matrices then differ in their formats.
IN_PART = [r"re:.*\.(k|up)_proj$", "model.layers.0.mlp.down_proj"]
FP8_IN_PART = "FP8_BLOCK", IN_PART, {"block_structure": [16, 32]}
W8_IN_PART = "W8A16", IN_PART, {"group_size": 32}
FORMATS = {
    "awq": (write_grouped, {"config": AWQ}),
    "gptq": (write_grouped, {"config": GPTQ}),
    "gptq 8-bit": (write_grouped, {"config": GPTQ | {"bits": 8, "group_size": -1, "desc_act": False}}),
    "gptq_v2": (write_grouped, {"config": GPTQ | {"group_size": 48, "checkpoint_format": "gptq_v2"}}),
    "gptq in part": (write_grouped, {"config": GPTQ, "skip": ["k_proj", "o_proj"], "same_order": False}),
    "fp8 blocks": (write_fp8, {"block": (16, 32)}),
    "fp8 tensors": (write_fp8, {"block": None}),
    "W4A16": (write_compressed, {"preset": "W4A16", "group_size": 32}),
    "W4A16 asymmetric": (write_compressed, {"preset": "W4A16_ASYM", "group_size": 64}),
    "W8A16": (write_compressed, {"preset": "W8A16", "group_size": None, "strategy": "channel"}),
    "W8A8": (write_compressed, {"preset": "W8A8"}),
    "W8A8 asymmetric": (write_compressed, {"preset": "W8A8", "symmetric": False}),
    "FP8": (write_compressed, {"preset": "FP8"}),
    "FP8 by channel": (write_compressed, {"preset": "FP8_DYNAMIC"}),
    "FP8 by block": (write_compressed, {"preset": "FP8_BLOCK", "block_structure": [16, 32]}),
    "fp8 in blocks of an odd width": (write_fp8, {"block": (16, 4)}),
    "MXFP8": (write_compressed, {"preset": "MXFP8"}),
    "MXFP4": (write_compressed, {"preset": "MXFP4A16"}),
    "NVFP4": (write_compressed, {"preset": "NVFP4"}),
    "NVFP4 and FP8": (write_compressed, {"preset": "NVFP4A16", "others": [FP8_IN_PART]}),
    "W4A16 and W8A16": (write_compressed, {"preset": "W4A16", "group_size": 32, "others": [W8_IN_PART]}),
    "ModelOpt NVFP4": (write_model_opt, {"algorithm": "NVFP4"}),
    "ModelOpt FP8 by block": (write_model_opt, {"algorithm": "fp8_pb_wo"}),
    "ModelOpt NVFP4 and FP8": (write_model_opt, {"algorithm": "W4A16_NVFP4", "in_attention": "FP8"}),
}
PROMPT, GREEDY = list(range(0, 250, 5)), {"max_tokens": 50, "temperature": 0}


def write(tiny, folder, format, kind="llama2", **overrides):
    writer, options = FORMATS[format]
    return writer(tiny(kind, **SIZES | overrides), folder, **options)


def test_the_tests_pack_as_the_libraries_do():
    """The words are those that AutoAWQ 0.2.7 and AutoGPTQ 0.7.1 give for these values."""
    values, zeros = (torch.arange(1024).view(32, 32) * 7) // 5 % 16, torch.arange(32).view(32, 1) % 15 + 1
    awq, gptq = (f(values, zeros, zeros, zeros, 4) for f in (pack_awq, pack_gptq))
    assert awq["qweight"][3].tolist() == [-727640108, 1243053386, -1585589087, 399788567]
    assert awq["qzeros"][0].tolist() == [-2042464975, 516619705, -1756133822, 802889418]
    assert gptq["qweight"][:, 3].tolist() == [249342326, -1165536207, 1697783788, 285067928]
    assert gptq["qzeros"][0].tolist() == [1985229328, 249346712, -2023406815, 284019625]


@pytest.mark.parametrize("format", FORMATS)
def test_any_slice_has_exactly_the_stored_weights(tiny, tmp_path, format):
    quantized, plain = write(tiny, tmp_path, format)
    files, module = ModelFiles.open(str(quantized)), "model.layers.1.mlp.down_proj"
    expected = read_weights(plain)[f"{module}.weight"]
    for rows, columns in [(range(64), range(128)), (range(3, 22), range(43, 86)), (range(63, 64), range(1))]:
        part = MatrixSlice(module, (64, 128), rows, columns)
        reader = QuantizedReader(Checkpoint(files.weights()), files.config.stored_format, part)
        weights = reader.read(torch.float32, shapes_only=False)
        assert isinstance(weights, torch.Tensor) == ("odd" in format)
        # NVFP4's two scales may be multiplied in another order.
        error = 3e-7 if "NVFP4" in format else 0
        torch.testing.assert_close(widen(weights), expected[rows][:, columns], rtol=error, atol=0)
        assert widen(reader.read(torch.float32, shapes_only=True)).shape == (len(rows), len(columns))


def test_gpt_oss_s_stacks_of_experts(tmp_path):
    blocks, scales, expected = random_mxfp4_stack(3, 20, 96)
    save_file({"experts.up_blocks": blocks, "experts.up_scales": scales}, path := tmp_path / "weights")
    entry, format = StackEntry(Checkpoint([path]), 1, 3), parse_quantization({"quant_method": "mxfp4"})
    assert is_quantized(entry, "experts.up")
    reader = QuantizedReader(entry, format, MatrixSlice("experts.up", (20, 96), range(4, 18), range(37, 75)))
    odd, shapes = (
        take_rows(reader.read(torch.bfloat16, each), torch.arange(1, 14, 2)) for each in (False, True)
    )
    assert make_backend(NATIVE[0]).matrix(odd).lookup(ints(range(7))).equal(expected[1, 5:18:2, 37:75])
    assert widen(shapes).shape == (7, 38)


@pytest.mark.parametrize("bits", [4, 8])
def test_gptq_with_zero_points_of_0_and_an_unset_order(tmp_path, bits):
    zeros, scales = torch.arange(32).view(16, 2) % 3, torch.ones(16, 2).half()
    stored = pack_gptq(torch.zeros(16, 64), scales, zeros, torch.zeros(64), bits)
    save_file({f"m.{name}": each.contiguous() for name, each in stored.items()}, path := tmp_path / "weights")
    part, format = (
        MatrixSlice("m", (16, 64), range(1, 16), range(64)),
        parse_quantization(GPTQ | {"bits": bits}),
    )
    weights = QuantizedReader(Checkpoint([path]), format, part).read(torch.float32, shapes_only=False)
    assert widen(weights).equal(-zeros[1:].repeat_interleave(32, 1).float())


@pytest.mark.parametrize("format", FORMATS)
def test_parity_with_transformers(tiny, tmp_path, format):
    quantized, plain = write(tiny, tmp_path, format)
    assert_parity(plain, PROMPT, *OfflineEngine(quantized, "torch").generate((PROMPT, GREEDY)))
    for kernels in NATIVE:
        (generated,) = OfflineEngine(quantized, kernels).generate((PROMPT, GREEDY))
        if "fp" in format.lower():
            assert_parity(plain, PROMPT, generated)
        else:
            assert_integer_parity(plain, PROMPT, generated, 7 if "A8" in format else 16)


@pytest.mark.parametrize("kind", ["phi4", "qwen3_moe", "mixtral", "gemma3"])
@pytest.mark.parametrize("format", ["awq", "gptq"])
def test_fused_projections_partial_rope_and_experts(tiny, tmp_path, format, kind):
    quantized, plain = write(tiny, tmp_path, format, kind)
    assert_integer_parity(plain, PROMPT, *OfflineEngine(quantized, NATIVE[0]).generate((PROMPT, GREEDY)))


@pytest.mark.parametrize("kernels", DEVICES)
@pytest.mark.parametrize(
    ("format", "kind"),
    [
        ("gptq", "qwen3_moe"),
        ("awq", "mixtral"),
        ("fp8 blocks", "phi4"),
        # torch_xla's environment has no compressed-tensors to write these. It reads gpt-oss's MXFP4.
        *([("NVFP4 and FP8", "llama2"), ("MXFP4", "llama2")] if "static" in DEVICES else []),
    ],
)
def test_parity_on_accelerators(tiny, tmp_path, kernels, format, kind):
    (quantized, plain), prompt = write(tiny, tmp_path, format, kind), PROMPT[:9]
    assert_parity(
        plain, prompt, *OfflineEngine(quantized, kernels).generate((prompt, GREEDY | {"max_tokens": 3}))
    )


@pytest.mark.parametrize("format", ["awq", "fp8 blocks", "MXFP4", "ModelOpt NVFP4 and FP8"])
def test_widening_is_planned_for_and_reported(tiny, tmp_path, format):
    config = ModelFiles.open(str(write(tiny, tmp_path, format)[0])).config
    settings = EngineSettings.without_env(model="m", dtype="bfloat16")
    native, cuda, widened = (rank_needs(config, settings, k)[0].weights[0] for k in ("cpu", "cuda", "npu"))
    assert (cuda < 0.8 * widened, note_on_widening(config, settings, "cuda")) == (True, None)
    assert widened == 2 * config.parameters
    assert "converted to bfloat16" in note_on_widening(config, settings, "npu")
    assert (native < 0.75 * widened, note_on_widening(config, settings, "cpu")) == (True, None)


@pytest.mark.parametrize(
    ("format", "kind", "named"),
    [
        ("MXFP4", "llama2", "mxfp4"),
        ("ModelOpt NVFP4", "qwen3_moe", "nvfp4"),
        ("ModelOpt NVFP4 and FP8", "qwen3_moe", "nvfp4 and fp8"),
    ],
)
def test_the_plan_has_the_checkpoint_s_size(tiny, tmp_path, format, kind, named):
    quantized, _ = write(tiny, tmp_path, format, kind, moe_intermediate_size=32)
    config = ModelFiles.open(str(quantized)).config
    assert set(str(config.stored_format).split()) == set(named.split())
    stored = sum(each.nbytes for each in read_weights(quantized).values() if each.ndim == 2)
    (needs,) = rank_needs(config, EngineSettings.without_env(model="m"))
    assert needs.weights[0] == pytest.approx(stored, rel=0.002)


def planned(folder, quantization_config):
    """The config, and its weights' bytes when floats take two."""
    raw = json.loads((folder / "config.json").read_text())
    config = parse_config(raw | {"quantization_config": quantization_config})
    return config, rank_needs(config, EngineSettings.without_env(model="m", dtype="bfloat16"))[0].weights[0]


@pytest.mark.parametrize("kind", ["gpt_oss", "gemma4_moe"])
def test_the_plan_has_only_routed_experts_in_gpt_oss_s_format(tiny, kind):
    config, size = planned(tiny(kind), {"quant_method": "mxfp4"})
    experts = config.expert_parameters[0]
    assert size == 2 * (config.parameters - experts) + experts * 17 // 32


def test_the_plan_has_latent_attention_s_quantized_heads_in_float32(tiny):
    fp8 = {"quant_method": "fp8"}
    quantized, floats = (planned(tiny("deepseek_v3"), c)[1] for c in (fp8, fp8 | {"ignore": ["kv_b_proj"]}))
    heads = sum(w.numel() for name, w in read_weights(tiny("deepseek_v3")).items() if "kv_b_proj" in name)
    assert quantized - floats == 2 * heads


def test_with_mixed_precision_the_closest_target_decides():
    targets = {4: ["re:.*mlp"], 8: ["model.language_model.layers.0.mlp.up_proj", "lm_head"]}
    groups = {str(bits): {"weights": {"num_bits": bits}, "targets": each} for bits, each in targets.items()}
    format = parse_quantization(compressed() | {"config_groups": groups})
    modules = "model.layers.0.mlp.up_proj", "model.layers.1.mlp.up_proj", "lm_head"
    assert [format.expected_of(each).bits for each in modules] == [8, 4, 8]
    assert format.expected_of("model.layers.0.self_attn.q_proj") is None
    with pytest.raises(KvbatonError, match=r"gives none to .*q_proj"):
        format.of_quantized("model.layers.0.self_attn.q_proj")


@pytest.mark.parametrize(("format", "widened"), [("awq", False), ("gptq", True)])
def test_cuda_plans_to_widen_experts_with_reordered_inputs(tiny, tmp_path, format, widened):
    config = ModelFiles.open(str(write(tiny, tmp_path, format, "mixtral")[0])).config
    assert bool(note_on_widening(config, EngineSettings.without_env(model="m"), "cuda")) == widened


def compressed(format="pack-quantized", **weights):
    groups = {"group_0": {"weights": {"num_bits": 4, "group_size": 128} | weights}}
    return {"quant_method": "compressed-tensors", "format": format, "config_groups": groups}


@pytest.mark.parametrize(
    ("config", "named"),
    [
        ({"quant_method": "bitsandbytes"}, "bitsandbytes"),
        ("awq", "quant_method"),
        (AWQ | {"version": "gemv"}, "gemv"),
        (AWQ | {"group_size": 0}, "group_size"),
        (GPTQ | {"bits": 3}, "bits 3"),
        (GPTQ | {"checkpoint_format": "marlin"}, "marlin"),
        (GPTQ | {"dynamic": {"+:.*mlp.*": {"bits": 8}}}, "dynamic"),
        (compressed("mxfp6-pack-quantized"), "mxfp6"),
        (compressed("nvfp4-pack-quantized", type="float"), "group_size 128 is not supported, only 16"),
        ({"quant_method": "modelopt", "quant_algo": "NVFP4_AWQ"}, "NVFP4_AWQ"),
        ({"quant_method": "modelopt", "quant_algo": "NVFP4", "group_size": 32}, "group_size 32"),
        ({"quant_method": "modelopt", "quant_algo": "MIXED_PRECISION"}, "needs quantized_layers"),
        (compressed(strategy="tensor_group"), "tensor_group"),
        (compressed() | {"transform_config": {"config_groups": {"u": {}}}}, "transform_config"),
        (compressed() | {"sparsity_config": {"format": "sparse-24-bitmask"}}, "sparse-24"),
        (
            compressed() | {"config_groups": {"a": {"weights": {"num_bits": 4}}, "b": {"weights": {}}}},
            "different formats",
        ),
    ],
)
def test_another_format_is_refused_by_name(config, named):
    with pytest.raises(KvbatonError, match=named):
        parse_quantization(config)


@pytest.mark.parametrize(
    ("config", "change", "named"),
    [
        (GPTQ | {"group_size": 64}, {}, "scales has the shape"),
        (GPTQ | {"bits": 8}, {}, "has the shape"),
        (None, {}, "lack .*q_proj.weight"),
        (GPTQ, {"model.layers.0.mlp.up_proj.g_idx": torch.arange(64).int()}, "groups that have no scale"),
    ],
)
def test_weights_that_contradict_the_config_are_refused(tiny, tmp_path, config, change, named):
    quantized, plain = write(tiny, tmp_path, "gptq")
    with pytest.raises(KvbatonError, match=named):
        OfflineEngine(
            write_copy(plain, tmp_path / "bad", read_weights(quantized) | change, config), NATIVE[0]
        )
