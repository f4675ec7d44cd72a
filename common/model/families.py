"""The model families. Each is a row that says how it differs from Llama."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal


@dataclass(frozen=True)
class ExpertNames:
    """The tensors of a mixture of experts, within a layer. `{}` is the expert's number.

    Names without it are of tensors that stack all the experts. If `gate` and `up` are the same, the gate
    projection is its first half.
    """

    router: str
    gate: str
    up: str
    down: str


@dataclass(frozen=True)
class Family:
    architecture: str
    defaults: Mapping[str, object] = field(default_factory=dict)  # where transformers' differ from Llama's
    qkv_bias: bool = False
    qk_norm: bool = False
    fused_projections: bool = False  # the checkpoint has qkv_proj and gate_up_proj
    partial_rope: bool = False  # it may rotate only the first channels of a head
    multipliers: bool = False  # Granite's, on the embeddings, attention scores, residuals and logits
    # Gemma's: a norm after each block too, norm weights that are stored minus 1, embeddings times the root of
    # the hidden size, and another RoPE in the sliding layers.
    gemma_layers: bool = False
    skips_rope: bool = False  # some layers have no position embedding
    # Which layers have the sliding window, unless the config lists them in layer_types.
    sliding_window: Literal[
        "never", "always", "if enabled", "last layers", "most layers", "layers without RoPE"
    ] = "never"
    experts: ExpertNames | None = None


FAMILIES = {
    "llama": Family("LlamaForCausalLM"),
    "mistral": Family("MistralForCausalLM", sliding_window="always"),
    "qwen2": Family("Qwen2ForCausalLM", qkv_bias=True, sliding_window="last layers"),
    "qwen3": Family("Qwen3ForCausalLM", {"head_dim": 128}, qk_norm=True, sliding_window="last layers"),
    "phi3": Family(
        "Phi3ForCausalLM",
        {
            "rms_norm_eps": 1e-5,
            "max_position_embeddings": 4096,
            "original_max_position_embeddings": 4096,
            "sliding_window": None,
        },
        fused_projections=True,
        partial_rope=True,
        sliding_window="always",
    ),
    "granite": Family("GraniteForCausalLM", multipliers=True),
    "smollm3": Family(
        "SmolLM3ForCausalLM",
        {
            "num_key_value_heads": 4,
            "max_position_embeddings": 32768,
            "rope_theta": 2e6,
            "sliding_window": None,
            "tie_word_embeddings": True,
        },
        skips_rope=True,
        sliding_window="layers without RoPE",
    ),
    "gemma3_text": Family(
        "Gemma3ForCausalLM",
        {  # published multimodal checkpoints leave most of these out
            "vocab_size": 262208,
            "num_attention_heads": 8,
            "num_key_value_heads": 4,
            "head_dim": 256,
            "hidden_activation": "gelu_pytorch_tanh",
            "max_position_embeddings": 131072,
            "query_pre_attn_scalar": 256,
            "rope_theta": 1e6,
            "tie_word_embeddings": True,
            "use_sliding_window": True,
        },
        qk_norm=True,
        gemma_layers=True,
        sliding_window="most layers",
    ),
    "mixtral": Family(
        "MixtralForCausalLM",
        {
            "num_key_value_heads": 8,
            "max_position_embeddings": 131072,
            "rms_norm_eps": 1e-5,
            "rope_theta": 1e6,
            "sliding_window": None,
        },
        sliding_window="always",
        experts=ExpertNames(
            "block_sparse_moe.gate", *(f"block_sparse_moe.experts.{{}}.w{i}" for i in (1, 3, 2))
        ),
    ),
    "qwen3_moe": Family(
        "Qwen3MoeForCausalLM",
        {
            "num_key_value_heads": 4,
            "max_position_embeddings": 32768,
            "num_local_experts": 128,
            "num_experts_per_tok": 8,
            "moe_intermediate_size": 768,
            "norm_topk_prob": False,
        },
        qk_norm=True,
        sliding_window="if enabled",
        experts=ExpertNames(
            "mlp.gate", *(f"mlp.experts.{{}}.{name}_proj" for name in ("gate", "up", "down"))
        ),
    ),
    "granitemoe": Family(
        "GraniteMoeForCausalLM",
        multipliers=True,
        experts=ExpertNames(
            *(
                f"block_sparse_moe.{name}"
                for name in ("router.layer", "input_linear", "input_linear", "output_linear")
            )
        ),
    ),
}
# Of these, the text model is served. Each has its architecture, and the model_type of that text model.
MULTIMODAL = {"gemma3": ("Gemma3ForConditionalGeneration", "gemma3_text")}
