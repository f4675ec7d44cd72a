"""Every setting. Each has a flag and an environment variable: --kv-dtype is KVBATON_KV_DTYPE."""

import json
import ssl
from dataclasses import dataclass
from typing import Annotated, Any, Literal, Self, TypeVar

from pydantic import (
    ByteSize,
    Field,
    PositiveFloat,
    PositiveInt,
    ValidationInfo,
    create_model,
    field_validator,
)
from pydantic_settings import BaseSettings, NoDecode, SettingsConfigDict

from kvbaton.common.addresses import is_loopback
from kvbaton.common.credentials import Authenticator, Credentials, Tls
from kvbaton.common.errors import KvbatonError
from kvbaton.common.limits import MAX_ADAPTERS
from kvbaton.common.log_format import LogFormat
from kvbaton.common.setting_types import (
    Adapters,
    BatchTokens,
    BlockSize,
    DecodeSize,
    Dtype,
    Folder,
    HostNames,
    JsonObject,
    Key,
    KeyLimit,
    KeyNames,
    Keys,
    MeshName,
    Names,
    Origins,
    ParallelSize,
    Port,
    PrefillSize,
    RedisUrl,
    to_variable,
)

RoleName = Literal["prefill", "decode"]
ROLES: tuple[RoleName, ...] = ("prefill", "decode")
DtypeOrAuto = Literal["auto", Dtype]
KvDtype = Literal["auto", Dtype, "fp8"]
Quantization = Literal["none", "int8", "int4", "w8a8", "w4a8"]
ToolCallParser = Literal[
    "auto",
    "hermes",
    "qwen3_json",
    "qwen3_coder",
    "qwen3_xml",
    "mistral",
    "llama3_json",
    "llama4_json",
    "deepseek_v3",
    "deepseek_v31",
    "deepseek_v32",
    "deepseek_v4",
    "granite",
    "openai",
    "gemma4",
    "glm45",
    "glm47",
    "kimi_k2",
    "minimax_m2",
    "lfm2",
    "nemotron_json",
]
ReasoningParser = Literal[
    "auto",
    "openai_gptoss",
    "gemma4",
    "glm45",
    "glm47",
    "kimi_k2",
    "minimax_m2",
    "minimax_m2_append_think",
    "nemotron_v3",
    "deepseek_v3",
    "deepseek_v4",
    "deepseek_r1",
    "qwen3",
]
ModelImpl = Literal["auto", "native", "transformers"]
DeviceOrAuto = Literal["auto", "cpu", "cuda", "xla", "npu"]
S = TypeVar("S", bound="Settings")


def setting(default: Any, help: str, **checks: Any) -> Any:
    return Field(default, description=help, **checks)


@dataclass(frozen=True)
class FromLauncher:
    """What `serve` tells a service that it starts. It has no flag and no variable."""

    address: str | None = None  # of the launcher, for a router
    core_table: str | None = None  # a group's rows of the table through which groups lend each other cores
    weights_digest: str | None = None  # a group starts only with such weights
    adapters_digest: str | None = None  # and with such adapters


class Settings(BaseSettings):
    model_config = SettingsConfigDict(env_prefix="KVBATON_", env_ignore_empty=True, frozen=True)

    @classmethod
    def of_users(cls) -> list[str]:
        """The names of the settings that have a flag and a variable."""
        return [name for name, field in cls.model_fields.items() if field.annotation is not FromLauncher]

    @classmethod
    def settings_customise_sources(  # type: ignore[override]
        cls, _: type[BaseSettings], init_settings: Any, env_settings: Any, **others: Any
    ) -> tuple[Any, ...]:
        def variables() -> dict[str, Any]:
            return {name: value for name, value in env_settings().items() if name in cls.of_users()}

        return init_settings, variables

    @classmethod
    def without_env(cls, **given: Any) -> Self:
        """Settings with the given values and defaults for the rest. Environment variables are ignored."""
        defaults = {
            name: field.default for name, field in cls.model_fields.items() if not field.is_required()
        }
        return cls(**defaults | given)

    @classmethod
    def from_json(cls, text: str) -> Self:
        return cls.without_env(**json.loads(text))

    def subset(self, kind: type["Settings"]) -> dict[str, Any]:
        """The values of those settings that `kind` defines."""
        return self.model_dump(include=set(kind.model_fields))

    def environment(self) -> dict[str, str]:
        """The environment variables that pass these settings to another process."""
        given = {name: value for name, value in self.model_dump().items() if value is not None}
        return {f"KVBATON_{name.upper()}": to_variable(value) for name, value in given.items()}


class TlsSettings(Settings):
    tls_ca: str | None = setting(None, "PEM file of the authority that signed the services' certificates.")
    tls_cert: str | None = setting(None, "PEM file of this process's certificate, for gRPC over TLS.")
    tls_key: str | None = setting(None, "PEM file of that certificate's private key.")
    tls_server_name: str | None = setting(
        None, "Name to expect in peers' certificates. Default: their address."
    )


class ServiceSettings(TlsSettings):
    tls_mutual: bool = setting(False, "Require a client certificate from every gRPC caller.")
    mesh_token: Key | None = setting(None, "A shared secret with which the services authenticate each other.")
    mesh_name: MeshName | None = setting(
        None, "A name that all of a mesh's services share. It keeps meshes on one Redis apart."
    )
    insecure: bool = setting(False, "Allow listening on a non-loopback address without authentication.")
    host: str = setting("127.0.0.1", "Address to listen on.")
    redis_url: RedisUrl | None = setting(
        None, "The Redis used for service discovery and the request journal."
    )
    log_level: Literal["debug", "info", "warning", "error"] = setting("info", "Lowest severity to log.")
    log_format: LogFormat = setting("text", "With json, each line of the log is a JSON object.")
    otlp_traces_endpoint: str | None = setting(
        None,
        "An OTLP collector's gRPC URL, such as http://localhost:4317, for traces.",
        pattern="^https?://.",
    )

    def credentials(self) -> Credentials:
        tls = Tls.read(self.tls_ca, self.tls_cert, self.tls_key, self.tls_server_name, self.tls_mutual)
        return Credentials(self.mesh_token, tls)

    def check_exposure(self, host: str, authenticated: bool, flag: str) -> None:
        if not (authenticated or self.insecure or is_loopback(host)):
            raise KvbatonError(
                f"Anyone who can reach {host} could use this service. Set {flag}, or pass --insecure."
            )

    def check_internal_exposure(self, host: str) -> None:
        self.check_exposure(host, bool(self.mesh_token or self.tls_mutual), "--mesh-token or --tls-mutual")


class KeySettings(Settings):
    api_key: Keys = setting((), "An API key that callers must send. Repeat the flag for several keys.")
    key_name: KeyNames = setting(
        (), "A key's name in logs and metrics. Repeat it for each --api-key, in order."
    )

    @field_validator("key_name", "key_max_requests", "key_tokens_per_minute", check_fields=False)
    @classmethod
    def _one_for_each_key(cls, values: tuple[object, ...], info: ValidationInfo) -> tuple[object, ...]:
        keys = len(info.data.get("api_key", ()))
        if len(values) not in (0, keys, int(info.field_name != "key_name")):
            raise ValueError(f"has {len(values)} values for {keys} API keys")
        return values

    def authenticator(self) -> Authenticator:
        return Authenticator(self.api_key, "API key")

    def key_names(self) -> list[tuple[str, str]]:
        """Each key's tenant and name. With no API keys, all callers are one tenant."""
        tenants = list(map(self.authenticator().tenants.__getitem__, self.api_key))
        names = self.key_name or [tenant[:8] for tenant in tenants]
        return list(zip(tenants, names, strict=True)) or [("", "none")]


class TimingSettings(Settings):
    liveness_timeout: float = setting(
        3.0, "Seconds without a heartbeat after which a peer counts as frozen.", ge=1
    )
    ttft_target: PositiveFloat = setting(
        2.0,
        "Target time to first token, in seconds. A step with only prompts takes up to half of it, and "
        "prompts that can still meet it go first.",
    )
    tpot_target: PositiveFloat = setting(
        0.05,
        "Target time per output token, in seconds. Prompts fill each step up to this, and streams that "
        "cannot all meet it take turns.",
    )


class DrainSettings(Settings):
    drain_timeout: PositiveFloat = setting(
        900.0, "Seconds that a draining service waits for its remaining requests."
    )


class ModelSettings(Settings):
    model: str = Field(description="A name on the Hugging Face hub, or a folder.")
    revision: str | None = setting(None, "A branch, tag or commit of the model on the hub. Default: main.")
    max_model_len: Annotated[int, Field(ge=2)] | None = setting(
        None, "Maximum tokens of prompt plus output. Default: the model's context length."
    )
    model_impl: ModelImpl = setting(
        "auto", "Whose code computes the model; auto takes transformers' for a family that kvbaton lacks."
    )


class GrpcServiceSettings(ServiceSettings):
    grpc_port: Port = setting(0, "gRPC port; 0 takes a free one.")
    metrics_port: Port = setting(0, "Port of /metrics; 0 takes a free one, which the status lists.")
    advertise_address: str | None = setting(None, "HOST or HOST:PORT by which peers reach this service.")
    from_launcher: Annotated[FromLauncher, NoDecode] = FromLauncher()


class PoolSettings(Settings):
    """Settings that may differ between the pools. For each --X, `serve` has --prefill-X and --decode-X."""

    tp: ParallelSize = setting(1, "Tensor-parallel size: the ranks in each pipeline stage.")
    pp: ParallelSize = setting(1, "Pipeline-parallel size: the number of stages.")
    expert_parallel: bool = setting(
        False, "Give each tensor-parallel rank whole experts, instead of a slice of every expert."
    )
    device: DeviceOrAuto = setting("auto", "Device to run on; with auto, each group detects its own.")
    block_size: BlockSize = setting(16, "Tokens in a KV block.")
    kv_dtype: KvDtype = setting("auto", "Type of the KV cache; auto follows --dtype.")
    kv_blocks: PositiveInt | None = setting(
        None, "KV cache blocks in each group. Default: sized from free memory."
    )
    max_batch_tokens: BatchTokens | None = setting(
        None, "Maximum tokens in one step. Default: 256 on CPUs, else 2048."
    )


class EngineSettings(ModelSettings, PoolSettings, TimingSettings, DrainSettings):
    dtype: DtypeOrAuto = setting("auto", "Type of the weights; auto follows the checkpoint.")
    quantization: Quantization = setting(
        "none", "Quantize the weights as they are loaded. w8a8 and w4a8 have 8-bit activations too."
    )
    lora: Adapters = setting(
        (),
        "A LoRA adapter, as NAME=PATH: a folder or a hub name. A request's model picks it. Repeatable.",
        max_length=MAX_ADAPTERS,
    )
    draft_tokens: Annotated[int, Field(ge=0, le=64)] | None = setting(
        None,
        "The longest draft, for speculative decoding; 0 turns drafts off. "
        "Default: 16 on the native CPU kernels or with --draft-model, else 0.",
    )
    draft_model: str | None = setting(None, "A small model with the same tokenizer, to make drafts.")
    draft_quantization: Quantization | None = setting(
        None, "--quantization for the draft model. Default: int8 on the native CPU kernels, else none."
    )
    kernels: Literal[
        "auto",
        "amx",
        "avx512_bf16",
        "avx512_vnni",
        "avx512",
        "avx2",
        "neon_bf16",
        "neon_dotprod",
        "neon",
        "portable",
        "torch",
    ] = setting("auto", "CPU kernels; auto picks the fastest that this CPU supports.")
    max_sequences: PositiveInt = setting(128, "Maximum sequences that a group runs at once.", le=4096)
    memory: ByteSize | None = setting(None, "Memory to plan with, such as 16GiB. Default: what is free.")
    kv_memory_fraction: Annotated[float, Field(gt=0, le=1)] | None = setting(
        None,
        "KV cache's share of the memory left by the weights and a step. Default: 0.5 on CPUs, else 0.85.",
    )
    compile_cache: str = setting("~/.cache/kvbaton/xla", "Folder in which a TPU keeps compiled programs.")
    cores: str | None = setting(
        None,
        "Cores to compute on, such as 0-3,8. Default: all.",
        pattern=r"^\d{1,4}(-\d{1,4})?(,\d{1,4}(-\d{1,4})?)*$",
    )
    kv_transport: Literal["auto", "nixl", "tcp", "grpc"] = setting(
        "auto",
        "How KV moves between groups; auto tries shared memory, then tcp, then grpc. nixl is for RDMA.",
    )
    kv_disk: Folder | None = setting(None, "A folder in which cached KV outlives evictions and restarts.")
    kv_disk_size: ByteSize = setting(
        ByteSize(16 << 30), "The most bytes that --kv-disk may hold, such as 100GiB.", ge=1 << 20
    )
    transfer_timeout: PositiveFloat = setting(
        10.0, "Seconds without progress after which a KV transfer fails."
    )
    executor: Literal["local", "ray"] = setting("local", "Whether ranks start as local processes or on Ray.")
    ray_address: str | None = setting(None, "HOST:PORT of a Ray cluster, or auto. Default: a private one.")
    start_timeout: PositiveFloat = setting(
        60.0,
        "Seconds to wait for Ray resources, for ranks to connect, or for a rank that is silent as it loads.",
    )
    collective_interface: str | None = setting(
        None, "Network interface for a group's collectives. Default: the one with each node's address."
    )

    @property
    def on_ray(self) -> bool:
        return self.executor == "ray" or self.ray_address is not None

    @property
    def quantization_flags(self) -> list[str]:
        """Those of its flags, with their values, that quantize weights as they are loaded."""
        formats = {
            "--quantization": self.quantization,
            "--draft-quantization": self.draft_model and self.draft_quantization,
        }
        return [f"{flag} {value}" for flag, value in formats.items() if value not in (None, "none")]

    def for_role(self, role: RoleName) -> Self:
        """A prefill group samples only first tokens, so it makes no drafts and loads no draft model."""
        if role == "prefill" or self.draft_tokens == 0:
            return self.model_copy(update={"draft_tokens": 0, "draft_model": None})
        return self


class WorkerSettings(EngineSettings, GrpcServiceSettings):
    threads: PositiveInt | None = setting(
        None, "Compute threads, in total over the group's ranks. Default: one for each core."
    )
    devices: str | None = setting(
        None, "This host's accelerators to use, such as 0,1. Default: all visible ones."
    )
    kv_disk_salt: str | None = setting(
        None, "Part of the key of --kv-disk's files. Groups share files only if theirs are equal."
    )
    ray_share: float = setting(
        0.5, "Share of the Ray cluster's CPUs to use if --threads is not set.", gt=0, le=1
    )


class RoutingSettings(ModelSettings, KeySettings, TimingSettings):
    admin_key: Key | None = setting(None, "The key for `kvbaton drain`, `scale` and `update`.")
    share_cache_across_keys: bool = setting(
        False, "Let API keys use each other's cached KV. Each can then find out what the others have sent."
    )
    served_model_name: str | None = setting(None, "The model's name in the API. Default: MODEL.")
    model_alias: Names = setting((), "A further name for the model in the API. Repeatable.")
    chat_template: str | None = setting(None, "A Jinja file to use instead of the model's chat template.")
    default_chat_template_kwargs: JsonObject | None = setting(
        None, "A JSON object of variables for the chat template. A request's own override them."
    )
    tool_call_parser: ToolCallParser = setting(
        "auto", "The format of the model's tool calls; auto takes it from the chat template."
    )
    reasoning_parser: ReasoningParser = setting(
        "auto", "How reasoning is split from the answer; auto takes it from the chat template."
    )
    generation_config: Literal["none", "auto"] = setting(
        "none", "auto takes the defaults for sampling from the model's generation_config.json."
    )
    remote_prefill: Literal["auto", "always"] = setting(
        "auto",
        "auto lets a decode group compute very short prompts, and those that it would have much sooner "
        "than by a hand-off.",
    )
    max_queue: PositiveInt = setting(
        256, "Maximum choices that wait for their first token at one router, per decode group."
    )
    key_max_requests: KeyLimit = setting(
        (), "Maximum requests in progress for each key at one router. Give one value, or one for each key."
    )
    key_tokens_per_minute: KeyLimit = setting(
        (), "Maximum tokens a minute for each key at one router. Give one value, or one for each key."
    )
    recovery_timeout: PositiveFloat = setting(
        30.0, "Seconds that a request waits when no group is available."
    )
    journal_ttl: PositiveInt = setting(600, "Seconds for which Redis keeps a request after its end.")
    scaling_window: float = setting(
        10.0,
        "Seconds over which load is averaged. Scaling up takes 2 such windows, and scaling down 12.",
        ge=0.1,
    )


class RouterSettings(RoutingSettings, GrpcServiceSettings):
    grpc_port: Port = setting(50051, "gRPC port; 0 takes a free one.")
    prefill_addresses: str = setting("", "Prefill groups to use besides those in Redis, comma-separated.")
    decode_addresses: str = setting("", "Decode groups to use besides those in Redis, comma-separated.")


class HttpSettings(Settings):
    port: Port = setting(8000, "HTTP port; 0 takes a free one.")
    allowed_origins: Origins = setting(
        (), "An origin whose web pages may call the API (CORS), or * for all. Repeatable."
    )
    allowed_hosts: HostNames = setting(
        (), "A further host name by which a gateway with no API key is reached, or * for all. Repeatable."
    )
    ssl_certfile: str | None = setting(None, "PEM file of the gateway's certificate, for HTTPS.")
    ssl_keyfile: str | None = setting(None, "PEM file of its private key, unless that is in the same file.")
    response_ttl: PositiveInt = setting(
        3600, "Seconds for which Redis keeps a reply of /v1/responses.", le=10**9
    )
    response_quota: ByteSize = setting(
        ByteSize(256 << 20), "The most bytes of stored responses for each API key, such as 1GiB.", ge=1 << 10
    )

    def check_certificate(self) -> None:
        if self.ssl_certfile or self.ssl_keyfile:
            try:
                context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
                context.load_cert_chain(self.ssl_certfile or "", self.ssl_keyfile, password="")
            except OSError as error:
                raise KvbatonError(
                    f"--ssl-certfile or --ssl-keyfile cannot be used: {error}. Give PEM files: a certificate "
                    "and its own key, unencrypted."
                ) from None


class GatewaySettings(HttpSettings, ServiceSettings, KeySettings, DrainSettings):
    address: str | None = setting(
        None, "Routers' gRPC addresses, comma-separated. Default: those in Redis, else 127.0.0.1:50051."
    )
    response_redis_url: RedisUrl | None = setting(
        None, "A Redis for stored responses alone. Default: --redis-url."
    )


class ClientSettings(TlsSettings):
    address: str = setting("127.0.0.1:50051", "A router's gRPC address, or several with commas.")
    api_key: Keys = setting((), "The API key to send.")


class AdminSettings(ClientSettings):
    admin_key: Key | None = setting(None, "The router's --admin-key.")


def _with_settings_for_each_pool(kind: type[S]) -> type[S]:
    """Adds --prefill-X and --decode-X for each --X of `PoolSettings`. Read them with `pool_settings`."""
    fields: dict[str, Any] = {
        f"{role}_{name}": (
            field.rebuild_annotation() | None,
            setting(None, f"--{name.replace('_', '-')} for the {role} groups."),
        )
        for role in ROLES
        for name, field in PoolSettings.model_fields.items()
    }
    return create_model(kind.__name__, __base__=kind, __module__=__name__, **fields)


@_with_settings_for_each_pool
class ServeSettings(EngineSettings, RoutingSettings, HttpSettings, ServiceSettings):
    redis_url: RedisUrl | None = setting(None, "A Redis for request state. Default: start a private one.")
    grpc_port: Port = setting(50051, "gRPC port; 0 takes a free one.")
    prefill: PrefillSize | None = setting(
        None, "Prefill groups; with 0, decode groups compute the prompts. Default: 1, if devices suffice."
    )
    decode: DecodeSize = setting(1, "Decode groups.")
    data_dir: Folder | None = setting(
        None, "The folder for stored responses. Default: kvbaton/PORT in $XDG_STATE_HOME or ~/.local/state."
    )
    routers: PositiveInt = setting(1, "Routers. All but the first use free ports, which the status lists.")
    autoscale: bool = setting(False, "Resize the pools to fit the load and the latency targets.")
    min_prefill: PrefillSize | None = setting(
        None, "Minimum prefill groups with --autoscale. Default: --prefill."
    )
    max_prefill: PrefillSize | None = setting(
        None, "Maximum prefill groups with --autoscale. Default: four times --prefill."
    )
    min_decode: DecodeSize | None = setting(
        None, "Minimum decode groups with --autoscale. Default: --decode."
    )
    max_decode: DecodeSize | None = setting(
        None, "Maximum decode groups with --autoscale. Default: four times --decode."
    )

    def pool_settings(self, role: RoleName) -> dict[str, Any]:
        """The worker's settings for one pool."""
        # A pool also caches the other's KV, so a mesh with unlike pools shares files only with its like.
        names = "tp", "expert_parallel", "device", "kv_dtype"
        rounding = [[self._for_pool(each, name) for name in names] for each in ROLES]
        salt = repr(rounding) if self.prefill != 0 and rounding[0] != rounding[1] else None
        own = {name: self._for_pool(role, name) for name in PoolSettings.model_fields}
        return self.for_role(role).subset(EngineSettings) | own | {"kv_disk_salt": salt}

    def _for_pool(self, role: RoleName, name: str) -> Any:
        own = getattr(self, f"{role}_{name}")
        return getattr(self, name) if own is None else own
