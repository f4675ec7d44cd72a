"""Quantized copies of the tiny models. Each comes with an unquantized folder of the same weights."""

import copy
import json
import shutil

import torch
from safetensors.torch import load_file, save_file

from kvbaton.engine.kernels.minifloats import E4M3, E8M0, MinifloatWeights
from kvbaton.engine.kernels.weights import QuantizedWeights
from tests.support.tiny import chosen, oracle, oracle_logprobs


def pack(values, bits):
    """Along the last axis, with the first value in the lowest bits."""
    words = (values.long().unflatten(-1, (-1, 32 // bits)) << torch.arange(0, 32, bits)).sum(-1)
    return words.int().contiguous()


def pack_awq(values, scales, zeros, groups, bits):
    def interleaved(rows):
        return pack(rows.T.unflatten(1, (-1, 4, 2)).transpose(2, 3).flatten(1), bits)

    return {"qweight": interleaved(values), "qzeros": interleaved(zeros), "scales": scales.T}


def pack_gptq(values, scales, zeros, groups, bits, offset=1):
    qzeros = pack(zeros.T - offset, bits)  # a zero point of 0 borrows from its neighbour, as in GPTQModel
    return {"qweight": pack(values, bits).T, "qzeros": qzeros, "scales": scales.T, "g_idx": groups.int()}


def read_weights(folder):
    return {name: each for path in folder.glob("*.safetensors") for name, each in load_file(path).items()}


def write_copy(source, folder, weights, quantization_config=None):
    shutil.copytree(source, folder, ignore=shutil.ignore_patterns("*.safetensors*"))
    weights = {name: each.contiguous() for name, each in weights.items()}
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    config = json.loads((source / "config.json").read_text())
    extra = {"quantization_config": quantization_config} if quantization_config else {}
    (folder / "config.json").write_text(json.dumps(config | extra))
    return folder


def convert(source, folder, config, quantize, skip=(), ndim=2):
    """`quantize` gives a matrix's stored tensors, and the weights that they stand for.

    With an `ndim` of 3, it is given only the stacks of experts.
    """
    stored, plain = read_weights(source), read_weights(source)
    for name, weights in plain.items():
        module = name.removesuffix(".weight")
        is_kept = module.endswith((".gate", "_gate", ".router.layer", ".conv1d", *skip))
        if weights.ndim == ndim and ".layers." in name and not is_kept:
            tensors, plain[name] = quantize(stored.pop(name))
            stored |= {f"{module}.{key}": each for key, each in tensors.items()}
    return write_copy(source, folder / "quantized", stored, config), write_copy(
        source, folder / "plain", plain
    )


def write_grouped(source, folder, config, skip=(), same_order=True):
    """AWQ or GPTQ. Without `same_order`, the parts of a fused matrix differ in their activation order."""
    bits, generator = config["bits"], torch.Generator()

    def quantize(weights):
        inputs = weights.shape[1]
        size = inputs if config["group_size"] < 0 else config["group_size"]
        generator.manual_seed(0 if same_order else generator.initial_seed() + 1)
        groups = (
            torch.randperm(inputs, generator=generator) if config.get("desc_act") else torch.arange(inputs)
        ) // size
        of_group = [weights[:, groups == group] for group in range(-(-inputs // size))]
        largest = torch.stack([each.abs().amax(1) for each in of_group], 1)
        scales = (largest / (2 ** (bits - 1) - 3)).half()
        zeros = 2 ** (bits - 1) + torch.randint(-2, 3, scales.shape, generator=generator)
        values = (weights / scales[:, groups]).round().long() + zeros[:, groups]
        options = {"offset": 0} if config.get("checkpoint_format") == "gptq_v2" else {}
        packer = pack_awq if config["quant_method"] == "awq" else pack_gptq
        plain = (values - zeros[:, groups]) * scales[:, groups].float()
        return packer(values, scales, zeros, groups, bits, **options), plain

    return convert(source, folder, config, quantize, skip)


def write_fp8(source, folder, block, skip=()):
    """By transformers' own quantizer. Without a block, the scale has the name that AutoFP8 gives it."""
    from types import SimpleNamespace

    from transformers import FineGrainedFP8Config
    from transformers.integrations.finegrained_fp8 import Fp8Quantize

    quantizer = Fp8Quantize(
        SimpleNamespace(quantization_config=FineGrainedFP8Config(weight_block_size=block))
    )

    def quantize(weights):
        values, scales = quantizer.convert({"m.weight": weights}).values()
        plain = values.float() * torch.kron(scales, torch.ones(block or weights.shape))
        named = {"weight_scale_inv": scales} if block else {"weight_scale": scales.squeeze()}
        return {"weight": values, **named}, plain

    config = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": block}
    return convert(source, folder, config, quantize, skip)


def write_compressed(source, folder, preset, others=(), **changes):
    """By compressed-tensors itself, which also says what weights the stored tensors stand for.

    `others` has further presets, each with its targets and its changes.
    """
    from compressed_tensors.compressors import ModelCompressor
    from compressed_tensors.quantization import (
        QuantizationConfig,
        apply_quantization_config,
        preset_name_to_scheme,
    )
    from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

    model, groups = copy.deepcopy(oracle(source)), {}
    for name, targets, update in [(preset, ["Linear"], changes), *others]:
        groups[f"group_{len(groups)}"] = scheme = preset_name_to_scheme(name, targets)
        scheme.weights = scheme.weights.model_copy(update=update)
    apply_quantization_config(model, QuantizationConfig(config_groups=groups, ignore=["lm_head"]))
    for module in model.modules():
        if hasattr(module, "weight_scale"):
            high, wide = module.weight_scale.shape if module.weight_scale.ndim == 2 else (1, 1)
            blocks, whole = module.weight.data.unflatten(1, (wide, -1)).unflatten(0, (high, -1)), None
            if hasattr(module, "weight_global_scale"):
                module.weight_global_scale.data = whole = generate_gparam(blocks.min(), blocks.max())
            extremes, arguments = (
                (blocks.amin((1, 3)), blocks.amax((1, 3))),
                module.quantization_scheme.weights,
            )
            scales, zeros = calculate_qparams(*extremes, arguments, whole)
            module.weight_scale.data = scales.view_as(module.weight_scale)
            if hasattr(module, "weight_zero_point"):
                module.weight_zero_point.data = zeros.view_as(module.weight_zero_point)
    compressor, names = ModelCompressor.from_pretrained_model(model), read_weights(source).keys()
    compressor.compress_model(model)
    stored = {name: each for name, each in model.state_dict().items() if name in names or ".layers." in name}
    quantized = write_copy(source, folder / "quantized", stored)
    compressor.update_config(quantized)
    compressor.decompress_model(model)
    plain = {name: model.state_dict()[name].float() for name in names}
    for module in (name.removesuffix(".weight_global_scale") for name in stored if "weight_global" in name):
        packed, scales, divisor = (
            stored[f"{module}.weight_{each}"] for each in ("packed", "scale", "global_scale")
        )
        exact = dequantize_nvfp4(packed, scales, divisor)
        torch.testing.assert_close(exact, plain[f"{module}.weight"], rtol=2**-7, atol=0)
        plain[f"{module}.weight"] = exact
    return quantized, write_copy(source, folder / "plain", plain)


def dequantize_nvfp4(packed, scales, divisor):
    """By compressed-tensors, but in float32. Its decompressor rounds the result to bfloat16."""
    from compressed_tensors.compressors.nvfp4.helpers import unpack_fp4_from_uint8
    from compressed_tensors.quantization import preset_name_to_scheme
    from compressed_tensors.quantization.lifecycle.forward import dequantize

    values = unpack_fp4_from_uint8(packed, len(packed), 2 * packed.shape[1], torch.float32)
    arguments = preset_name_to_scheme("NVFP4", []).weights
    return dequantize(values, scales.float(), args=arguments, global_scale=divisor, dtype=torch.float32)


def random_nvfp4(weights):
    """Under ModelOpt's names."""
    outputs, inputs = weights.shape
    values = torch.randint(256, (outputs, inputs // 2), dtype=torch.uint8)
    scales, factor = (torch.rand(outputs, inputs // 16) * 448).to(E4M3), weights.std() / 800
    stored = {
        "weight": values,
        "weight_scale": scales,
        "weight_scale_2": factor,
        "input_scale": torch.ones(()),
    }
    return stored, dequantize_nvfp4(values, scales, 1 / factor)


def write_model_opt(source, folder, algorithm, in_attention=None):
    """With `in_attention` it has mixed precision, and its config is in a file of its own."""
    modules = [name.removesuffix(".weight") for name in read_weights(source) if name.endswith("_proj.weight")]
    algorithms = {name: in_attention if in_attention and "attn" in name else algorithm for name in modules}
    stored, plain = read_weights(source), read_weights(source)
    torch.manual_seed(0)
    for module, name in algorithms.items():
        weights = stored.pop(f"{module}.weight")
        if "NVFP4" in name:
            tensors, plain[f"{module}.weight"] = random_nvfp4(weights)
        else:  # no matrix is larger than one block
            scale = weights.abs().amax() / 448
            tensors = {"weight": (weights / scale).to(E4M3)}
            tensors["weight_scale"] = scale.view(1, 1, 1, 1) if name == "fp8_pb_wo" else scale
            plain[f"{module}.weight"] = tensors["weight"].float() * scale
        stored |= {f"{module}.{key}": each for key, each in tensors.items()}
    config = {"quant_method": "modelopt", "quant_algo": algorithm, "ignore": ["lm_head"]}
    quantized = write_copy(source, folder / "quantized", stored, None if in_attention else config)
    if in_attention:
        layers = {name: {"quant_algo": each} for name, each in algorithms.items()}
        section = {"quant_algo": "MIXED_PRECISION", "kv_cache_quant_algo": "FP8", "quantized_layers": layers}
        (quantized / "hf_quant_config.json").write_text(json.dumps({"quantization": section}))
    return quantized, write_copy(source, folder / "plain", plain)


def random_mxfp4_stack(experts, outputs, inputs):
    """The `_blocks` and `_scales` of gpt-oss, and [experts, outputs, inputs] as transformers widens them."""
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    blocks = torch.randint(256, (experts, outputs, inputs // 32, 16), dtype=torch.uint8)
    scales = torch.randint(119, 124, blocks.shape[:-1], dtype=torch.uint8)
    return blocks, scales, convert_moe_packed_tensors(blocks, scales, dtype=torch.float32).transpose(1, 2)


def assert_integer_parity(plain, prompt, choice, activation_bits=16):
    """The error may be twice that of transformers when it rounds each token's activations to so many bits."""

    def round_activations(module, arguments):
        (x,) = arguments
        step = x.abs().amax(-1, keepdim=True) / 2 ** (activation_bits - 1)
        return (x / step).round() * step

    tokens = choice.token_ids
    exact = chosen(oracle_logprobs(plain, prompt, tokens), tokens)
    linears = [m for name, m in oracle(plain, torch.float32).named_modules() if "_proj" in name]
    hooks = [linear.register_forward_pre_hook(round_activations) for linear in linears]
    rounded = chosen(oracle_logprobs(plain, prompt, tokens), tokens)
    for hook in hooks:
        hook.remove()
    ours, theirs = (float((each - exact).abs().mean()) for each in (torch.tensor(choice.logprobs), rounded))
    assert ours <= 2 * theirs + 1e-5, (ours, theirs)


def random_integers(bits, activation_bits, outputs, groups, scale_dtype):
    values, shape = (
        torch.randint(2**bits, (outputs, len(groups)), dtype=torch.uint8),
        (outputs, groups.max() + 1),
    )
    values[0] = 2**bits - 1
    scales = ((torch.rand(shape) + 0.5) / 2**bits * len(groups) ** -0.5).to(scale_dtype)
    zeros = torch.randint(2**bits, shape).to(scale_dtype)
    return QuantizedWeights(bits, values, scales, zeros, groups, activation_bits, torch.float32)


# Bits, group size and the scales' dtype.
MINIFLOATS = {
    "mxfp4": (4, 32, E8M0),
    "nvfp4": (4, 16, E4M3),
    "fp8": (8, 128, torch.float32),
    "fp8 in small blocks": (8, 8, torch.float32),
    "mxfp8": (8, 32, E8M0),
}


def random_minifloats(format, outputs, inputs, dtype, skipped=0):
    """Every finite value is as likely as any other. The products with unit inputs are about 1 in size."""
    bits, size, scale_dtype = MINIFLOATS[format]
    values = torch.randint(256, (outputs, -(-(skipped + inputs) * bits // 8)), dtype=torch.uint8)
    if bits == 8:
        values[values & 127 == 127] = 0
    scales = (2 ** (torch.rand(outputs, -(-(skipped + inputs) // size)) * 8 - 8)).to(scale_dtype)
    scales = scales if scale_dtype == torch.float32 else scales.view(torch.uint8)
    output_scales = (torch.rand(outputs) + 0.5) * inputs**-0.5 / (1 if bits == 4 else 32)
    return MinifloatWeights(bits, values, scales, scale_dtype, output_scales, size, skipped, inputs, dtype)
