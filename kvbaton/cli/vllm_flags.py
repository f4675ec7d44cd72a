"""What becomes of each of vLLM's common flags in `kvbaton serve`. docs/vllm.md has a summary."""

import json
import re
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, get_args

from kvbaton.common.errors import KvbatonError, excerpt, one_of
from kvbaton.common.limits import MAX_BATCH_TOKENS
from kvbaton.common.settings import ReasoningParser


@dataclass(frozen=True)
class Outcome:
    flags: dict[str, list[str]] = field(default_factory=dict)  # kvbaton's own, with their values
    note: str = ""
    variables: dict[str, str] = field(default_factory=dict)  # for the environment
    needs_quantized_model: bool = False  # vLLM would quantize a plain one, in a way that kvbaton does not


@dataclass(frozen=True)
class Rule:
    apply: Callable[[list[str]], Outcome]  # takes the values. It raises ValueError with what to do instead.
    max_values: int = 1
    ignores_values: bool = False  # so --config may give it a list


MANY = 1024


def _not_needed(reason: str, max_values: int = 1, only: tuple[str, ...] = (), instead: str = "") -> Rule:
    """If `only` is given, any other value is refused with `instead`."""

    def apply(values: list[str]) -> Outcome:
        if only and not set(values) <= set(only):
            raise ValueError(instead)
        return Outcome(note=f"is not needed: {reason}")

    return Rule(apply, max_values, ignores_values=not only)


def _refused(instead: str) -> Rule:
    def apply(_: list[str]) -> Outcome:
        raise ValueError(instead)

    return Rule(apply, 0)


def _becomes(flag: str, note: str = "", **renamed: str) -> Rule:
    return Rule(lambda values: Outcome({flag: [renamed.get(values[0], values[0])]}, note))


def _switches(flag: str, note: str = "") -> Rule:
    def apply(values: list[str]) -> Outcome:
        if values:
            raise ValueError("It takes no value")
        return Outcome({flag: []}, note)

    return Rule(apply, 0)


def _count(text: str) -> str:
    """vLLM reads 8k as 8,000 and 8K as 8,192."""
    if not (match := re.fullmatch(r"(\d{1,9}(?:\.\d+)?)([kKmM])", text)):
        return text
    return str(round(float(match[1]) * {"k": 1000, "K": 1024, "m": 1000**2, "M": 1024**2}[match[2]]))


def _max_model_len(values: list[str]) -> Outcome:
    if values[0] in ("-1", "auto"):
        return Outcome(note="is not needed: by default a request may be as long as the KV cache allows")
    return Outcome({"--max-model-len": [_count(values[0])]})


def _max_batch_tokens(values: list[str]) -> Outcome:
    if (count := _count(values[0])).isdecimal() and float(count) > MAX_BATCH_TOKENS:
        note = f"is lowered to {MAX_BATCH_TOKENS}. A longer prompt is computed in chunks"
        return Outcome({"--max-batch-tokens": [str(MAX_BATCH_TOKENS)]}, note)
    return Outcome({"--max-batch-tokens": [count]})


def _quantization(values: list[str]) -> Outcome:
    if re.fullmatch(
        r"(auto_)?(awq|gptq)(_marlin)?|marlin|compressed-tensors|modelopt\w*|fp8|(gpt_oss_)?mxfp4|None",
        values[0],
    ):
        note = "is not needed: a checkpoint names its own format. To quantize a plain one, give int8 or int4"
        return Outcome(note=note, needs_quantized_model=values[0] in ("fp8", "mxfp4"))
    return Outcome({"--quantization": values})


def _served_model_name(names: list[str]) -> Outcome:
    return Outcome({"--served-model-name": names[:1], "--model-alias": names[1:]})


def _lora_modules(modules: list[str]) -> Outcome:
    def name_and_path(module: str) -> str:
        match json.loads(module) if module.startswith("{") else module:
            case {"name": name, "path": path}:
                return f"{name}={path}"
        return module

    return Outcome({"--lora": list(map(name_and_path, modules))})


def _merged_objects(values: list[str]) -> dict[str, Any]:
    """Each value is a JSON object."""
    parts = list(map(json.loads, values))
    if not all(isinstance(part, dict) for part in parts):
        raise ValueError("Give a JSON object")
    return {key.replace("-", "_"): value for part in parts for key, value in part.items()}


def _speculative_config(values: list[str]) -> Outcome:
    match _merged_objects(values):
        case {"method": str(method)} if method.endswith("mtp"):
            return Outcome(note=_NO_MULTI_TOKEN_LAYERS)
        case {"method": "ngram", **config} | {"model": "ngram" | "[ngram]", **config}:
            flags = {}
        case {"model": str(model), **config} if config.get("method") in (None, "draft_model"):
            flags = {"--draft-model": [model]}
        case _:
            raise ValueError(
                "Only n-grams and a draft model are supported. Leave it out, or see --draft-model"
            )
    flags["--draft-tokens"] = (
        [str(config["num_speculative_tokens"])] if "num_speculative_tokens" in config else []
    )
    return Outcome(flags, "gives only the draft model and the longest draft. The rest is chosen as it runs")


def _reasoning_parser(values: list[str]) -> Outcome:
    if values[0] not in ("", *(names := get_args(ReasoningParser))):
        raise ValueError(f"Leave it out to take the format from the chat template, or give {one_of(names)}")
    return Outcome({"--reasoning-parser": [values[0] or "auto"]})


def _structured_outputs_config(values: list[str]) -> Outcome:
    config = _merged_objects(values)
    if config.get("disable_additional_properties"):
        raise ValueError(_CLOSE_SCHEMAS)
    if config.get("reasoning_parser_plugin"):
        raise ValueError(_NO_PLUGINS)
    if parser := config.get("reasoning_parser"):
        return replace(_reasoning_parser([parser]), note=f"gives only --reasoning-parser: {_LLGUIDANCE}")
    return Outcome(note=f"is not needed: {_LLGUIDANCE}")


def _guided_decoding_backend(values: list[str]) -> Outcome:
    if "no-additional-properties" in values[0]:  # an option, as in guidance:no-additional-properties
        raise ValueError(_CLOSE_SCHEMAS)
    return Outcome(note=f"is not needed: {_LLGUIDANCE}")


def _hf_token(values: list[str]) -> Outcome:
    if values[0].lower() in ("true", "false"):
        return Outcome(note="is not needed: the token of `hf auth login` is always used")
    return Outcome(variables={"HF_TOKEN": values[0]})


_ON_RAY = _refused("Ranks on several hosts are placed by Ray: give --ray-address")
_EDIT_CONFIG = _refused("Copy the model's folder, and change its config.json")
_USE_PROXY = _refused("Put a reverse proxy in front of the gateway")
_OWN_TOKENIZER = "Put the tokenizer's files in the model's folder, and serve that"
_NO_PLUGINS = "There are no plugins. Leave it out"
_LLGUIDANCE = "llguidance enforces every constraint"
_CLOSE_SCHEMAS = 'Put "additionalProperties": false in the schemas'
_KERNELS = "the kernels and graphs are chosen for the device"
_LOGS = "each request has one log line, with no prompt; --log-level warning turns that off"
_ADAPTERS = "every adapter is loaded at the start, whatever its rank"
_TEXT_ONLY = "only text is served"
_STATE = "a recurrent state is always float32"
_NO_MULTI_TOKEN_LAYERS = (
    "is ignored, which changes no answer: layers for multi-token prediction are not used. For other drafts, "
    "see --draft-tokens and --draft-model"
)
_WITHIN_A_GROUP = (
    "is taken as --expert-parallel, which divides the experts among one group's ranks. To divide them among "
    "the devices of a --data-parallel-size, give that number as --tp instead"
)

_RULES = {
    "--tensor-parallel-size -tp": _becomes("--tp"),
    "--pipeline-parallel-size -pp": _becomes("--pp"),
    "--data-parallel-size -dp": _becomes("--decode", "is taken as --decode, the number of decode groups"),
    "--enable-expert-parallel -ep": _switches("--expert-parallel", _WITHIN_A_GROUP),
    "--no-enable-expert-parallel": _switches("--no-expert-parallel"),
    "--distributed-executor-backend": _becomes("--executor", mp="local", uni="local"),
    "--dtype": _becomes("--dtype", half="float16", float="float32"),
    "--device": _becomes("--device", tpu="xla"),
    "--kv-cache-dtype": _becomes("--kv-dtype", fp8_e4m3="fp8"),
    "--num-gpu-blocks-override": _becomes("--kv-blocks"),
    "--gpu-memory-utilization --device-memory-utilization": _becomes(
        "--kv-memory-fraction",
        "is taken as --kv-memory-fraction, the KV cache's share of what the weights leave",
    ),
    "--generation-config": _becomes("--generation-config", vllm="none"),
    "--shutdown-timeout": _becomes("--drain-timeout"),
    "--log-level": Rule(lambda values: Outcome({"--log-level": [values[0].lower()]})),
    "--max-model-len": Rule(_max_model_len),
    "--max-num-batched-tokens": Rule(_max_batch_tokens),
    "--quantization -q": Rule(_quantization),
    "--served-model-name": Rule(_served_model_name, MANY),
    "--api-key": Rule(lambda keys: Outcome({"--api-key": keys}), MANY),
    "--lora-modules": Rule(_lora_modules, MANY),
    "--speculative-config -sc": Rule(_speculative_config),
    "--speculative-model --spec-model": _becomes("--draft-model"),
    "--num-speculative-tokens --spec-tokens": _becomes("--draft-tokens"),
    "--download-dir": Rule(lambda values: Outcome(variables={"HF_HUB_CACHE": values[0]})),
    "--hf-token": Rule(_hf_token),
    "--reasoning-parser": Rule(_reasoning_parser),
    "--structured-outputs-config": Rule(_structured_outputs_config),
    "--guided-decoding-backend": Rule(_guided_decoding_backend),
    "--trust-remote-code --no-trust-remote-code": _not_needed("no code of a checkpoint is ever run", 0),
    "--enable-prefix-caching --enable-chunked-prefill --async-scheduling --enable-auto-tool-choice "
    "--enable-reasoning --enable-prompt-tokens-details --enable-request-id-headers": _not_needed(
        "it is always on", 0
    ),
    "--no-enable-chunked-prefill --no-async-scheduling": _not_needed(
        "that changes no answer, and stays on", 0
    ),
    "--enforce-eager --no-enforce-eager --disable-custom-all-reduce --disable-cascade-attn": _not_needed(
        _KERNELS, 0
    ),
    "--compilation-config -cc -O --optimization-level --attention-backend --max-seq-len-to-capture "
    "--max-cudagraph-capture-size --performance-mode": _not_needed(_KERNELS),
    "--model-impl": _becomes("--model-impl", vllm="native"),
    "--moe-backend --linear-backend --mamba-backend --mamba-ssu-algorithm": _not_needed(_KERNELS),
    "--enable-flashinfer-autotune --no-enable-flashinfer-autotune": _not_needed(_KERNELS, 0),
    "--mamba-cache-dtype --mamba-ssm-cache-dtype --mamba-cache-philox-rounds": _not_needed(_STATE),
    "--enable-mamba-cache-stochastic-rounding": _not_needed(_STATE, 0),
    "--mamba-cache-mode": _not_needed("the prefix cache always keeps recurrent states"),
    "--stream-interval": _not_needed("tokens are sent after each step"),
    "--cudagraph-capture-sizes": _not_needed(_KERNELS, MANY),
    "--seed": _not_needed("a request's own seed fixes its tokens"),
    "--swap-space": _not_needed("a preempted request is computed again"),
    "--scheduling-policy": _not_needed("a request's priority always counts"),
    "--max-logprobs": _not_needed("a request may ask for up to 20"),
    "--api-server-count -asc": _not_needed("tokenizing is done by the routers; see --routers"),
    "--disable-log-requests --enable-log-requests --no-enable-log-requests --disable-log-stats "
    "--disable-uvicorn-access-log": _not_needed(_LOGS, 0),
    "--uvicorn-log-level --max-log-len": _not_needed(_LOGS),
    "--disable-fastapi-docs --disable-frontend-multiprocessing": _not_needed("there is no such part", 0),
    "--enable-lora --no-enable-lora --fully-sharded-loras": _not_needed(_ADAPTERS, 0),
    "--max-loras --max-lora-rank --max-cpu-loras --lora-dtype": _not_needed(_ADAPTERS),
    "--language-model-only": _not_needed(_TEXT_ONLY, 0),
    "--limit-mm-per-prompt --mm-processor-cache-gb --mm-processor-cache-type --mm-processor-kwargs "
    "--mm-encoder-tp-mode": _not_needed(_TEXT_ONLY),
    "--chat-template-content-format": _not_needed(
        "a message's parts are joined into one text",
        only=("auto", "string"),
        instead="A message's parts are always joined into one text, with newlines. Leave it out",
    ),
    "--allowed-methods --allowed-headers": _not_needed("an allowed origin may use any"),
    "--allow-credentials": _not_needed("a key is sent as a header, not as a cookie", 0),
    "--tokenizer-mode": _not_needed(
        "tokenizer.json is always read",
        only=("auto", "hf", "slow"),
        instead="Prompts are made with tokenizer.json and the chat template. Leave it out to use those",
    ),
    "--config-format": _not_needed(
        "config.json is always read", only=("auto", "hf"), instead="Leave it out to use config.json"
    ),
    "--load-format": _not_needed(
        "safetensors are always read",
        only=("auto", "safetensors", "fastsafetensors", "hf"),
        instead="Leave it out, and serve a checkpoint in safetensors",
    ),
    "--task --runner": _not_needed(
        "models are served for generation",
        1,
        ("auto", "generate"),
        "Embeddings and scores need another server",
    ),
    "--cpu-offload-gb": _not_needed(
        "nothing is offloaded", 1, ("0", "0.0"), "To fit the weights, use --tp, --pp or --quantization"
    ),
    "--no-enable-prefix-caching": _refused(
        "Leave it out. To keep requests from sharing KV, give each its own cache_salt"
    ),
    "--kv-cache-memory-bytes": _refused("Give the cache's size as --kv-blocks, or the total as --memory"),
    "--kv-transfer-config": _refused("Prefill and decode are split without it: see --prefill and --decode"),
    "--override-generation-config": _refused(
        "Put the values in the model's generation_config.json, and pass --generation-config auto"
    ),
    "--hf-overrides --rope-scaling --rope-theta --hf-config-path --disable-sliding-window": _EDIT_CONFIG,
    "--nnodes --node-rank --master-addr --master-port --headless --data-parallel-address "
    "--data-parallel-rpc-port --data-parallel-size-local --data-parallel-start-rank "
    "--data-parallel-hybrid-lb": _ON_RAY,
    "--root-path --uds --middleware --ssl-ca-certs --ssl-cert-reqs --ssl-ciphers": _USE_PROXY,
    "--skip-tokenizer-init": _refused("Leave it out. A prompt may be token ids anyway"),
    "--tool-parser-plugin --logits-processors": _refused(_NO_PLUGINS),
    "--reasoning-parser-plugin": _refused(f"{_NO_PLUGINS}, and the --reasoning-parser that it defines"),
    "--enable-sleep-mode": _refused("To free devices, shrink the pools with `kvbaton scale`"),
}
RULES = {flag: rule for flags, rule in _RULES.items() for flag in flags.split()}
# These are accepted if they repeat the value of another flag.
SAME_AS = {"--tokenizer": "--model", "--tokenizer-revision": "--revision", "--code-revision": "--revision"}


def outcome_of(flag: str, given: dict[str, list[str]]) -> Outcome:
    """`given` has every flag of the command line, with its values."""
    values = given[flag]
    try:
        if flag not in SAME_AS:
            return RULES[flag].apply(values) if flag in RULES else Outcome({flag: values})
        if values != given.get(SAME_AS[flag], ["main"]):
            raise ValueError(_OWN_TOKENIZER)
        return Outcome(note="is not needed: all files are read from the model")
    except json.JSONDecodeError as error:
        raise KvbatonError(f"{flag} is not valid JSON: {error}.") from None
    except ValueError as error:
        what = f"{flag} {excerpt(values[0])}" if values else flag
        raise KvbatonError(f"vLLM's {what} is not supported. {error}.") from None
