"""Every setting. Each is a flag, and a variable named KVBATON_ and the setting in capitals."""

import json
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    BeforeValidator,
    ByteSize,
    Field,
    PositiveFloat,
    PositiveInt,
)
from pydantic_settings import BaseSettings, NoDecode, SettingsConfigDict

from kvbaton.common.credentials import Authenticator, Credentials, Tls, is_key
from kvbaton.common.errors import KvbatonError
from kvbaton.common.limits import MAX_GROUPS
from kvbaton.common.model_config import Dtype
from kvbaton.common.rpc import is_loopback

RoleName = Literal["prefill", "decode"]
DtypeOrAuto = Literal["auto", Dtype]
DeviceOrAuto = Literal["auto", "cpu", "cuda", "xla", "npu"]
Degree = Annotated[int, Field(ge=1, le=1024)]
Port = Annotated[int, Field(ge=0, le=65535)]
PrefillSize = Annotated[int, Field(ge=0, le=MAX_GROUPS)]
DecodeSize = Annotated[int, Field(ge=1, le=MAX_GROUPS)]


def _whole_pages(size: int) -> int:
    if size % 16 or not 16 <= size <= 1024:
        raise ValueError("must be a multiple of 16, from 16 to 1024")
    return size


def _redis_url(url: str) -> str:
    if not url.startswith(("redis://", "rediss://", "unix://")):
        raise ValueError("must start with redis://, rediss:// or unix://")
    return url


def _key(key: str) -> str:
    if not is_key(key):
        raise ValueError("must have 1 to 1024 ASCII characters, with no space or comma")
    return key


def _listed(value: Any) -> Any:
    return [part.strip() for part in value.split(",")] if isinstance(value, str) else value


Key = Annotated[str, AfterValidator(_key)]
Keys = Annotated[tuple[Key, ...], NoDecode, BeforeValidator(_listed)]
BlockSize = Annotated[int, AfterValidator(_whole_pages)]
RedisUrl = Annotated[str, AfterValidator(_redis_url)]


def setting(default: Any, help: str, **checks: Any) -> Any:
    return Field(default, description=help, **checks)


class Settings(BaseSettings):
    model_config = SettingsConfigDict(env_prefix="KVBATON_", env_ignore_empty=True, frozen=True)

    @classmethod
    def exactly(cls, **given: Any) -> Self:
        """Defaults for all else, whatever this process's variables say."""
        defaults = {
            name: field.default for name, field in cls.model_fields.items() if not field.is_required()
        }
        return cls(**defaults | given)

    @classmethod
    def from_json(cls, text: str) -> Self:
        return cls.exactly(**json.loads(text))

    def part(self, kind: type["Settings"]) -> dict[str, Any]:
        return self.model_dump(include=set(kind.model_fields))

    def environment(self) -> dict[str, str]:
        """The variables that give another process these very settings."""
        given = {name: value for name, value in self.model_dump().items() if value is not None}
        return {
            f"KVBATON_{k.upper()}": ",".join(v) if isinstance(v, tuple) else str(v) for k, v in given.items()
        }


class TlsSettings(Settings):
    tls_ca: str | None = setting(None, "PEM file of the authority that signed the services' certificates.")
    tls_cert: str | None = setting(None, "PEM file of this process's certificate, for gRPC over TLS.")
    tls_key: str | None = setting(None, "PEM file of its key.")
    tls_server_name: str | None = setting(None, "The name in peers' certificates. Default: their address.")


class ServiceSettings(TlsSettings):
    tls_mutual: bool = setting(False, "Require a certificate of every gRPC caller.")
    mesh_token: Key | None = setting(None, "A secret that the services share and require of each other.")
    insecure: bool = setting(False, "Listen beyond loopback with no credentials.")
    host: str = setting("127.0.0.1", "Address to listen on.")
    redis_url: RedisUrl | None = setting(None, "The Redis through which the services meet.")
    log_level: Literal["debug", "info", "warning", "error"] = setting("info", "Least severe message to log.")
    otlp_traces_endpoint: str | None = setting(
        None,
        "An OTLP collector's gRPC URL, such as http://localhost:4317, for traces.",
        pattern="^https?://.",
    )

    def credentials(self) -> Credentials:
        tls = Tls.read(self.tls_ca, self.tls_cert, self.tls_key, self.tls_server_name, self.tls_mutual)
        return Credentials(self.mesh_token, tls)

    def check_exposure(self, host: str, guarded: bool, flag: str) -> None:
        if not (guarded or self.insecure or is_loopback(host)):
            raise KvbatonError(
                f"Anyone who can reach {host} could use this service. Set {flag}, or pass --insecure."
            )

    def check_internal_exposure(self, host: str) -> None:
        self.check_exposure(host, bool(self.mesh_token or self.tls_mutual), "--mesh-token or --tls-mutual")


class KeySettings(Settings):
    api_key: Keys = setting((), "A key that callers must show. Repeat it for several.")

    def authenticator(self) -> Authenticator:
        return Authenticator(self.api_key, "API key")


class TimingSettings(Settings):
    liveness_timeout: float = setting(3.0, "Seconds of silence after which a peer counts as frozen.", ge=1)
    ttft_target: PositiveFloat = setting(
        2.0, "Seconds to a first token. Prompts take turns by it, and near it decode groups help prefill."
    )
    tpot_target: PositiveFloat = setting(0.05, "Seconds a token that prompts may slow a running stream to.")


class DrainSettings(Settings):
    drain_timeout: PositiveFloat = setting(900.0, "Seconds that a draining service gives its last requests.")


class ModelSettings(Settings):
    model: str = Field(description="A name on the Hugging Face hub, or a folder.")
    max_model_len: Annotated[int, Field(ge=2)] | None = setting(
        None, "Longest prompt plus answer, in tokens. Default: the model's."
    )


class GrpcServiceSettings(ServiceSettings):
    grpc_port: Port = setting(0, "gRPC port; 0 takes a free one.")
    metrics_port: Port = setting(0, "Port of /metrics; 0 takes a free one, which the status lists.")
    advertise_address: str | None = setting(None, "HOST or HOST:PORT by which peers reach this service.")


class SideSettings(Settings):
    """What may differ between the pools. `serve` has --prefill-X and --decode-X for each."""

    tp: Degree = setting(1, "Tensor-parallel ranks in each stage.")
    pp: Degree = setting(1, "Pipeline stages.")
    device: DeviceOrAuto = setting("auto", "auto takes what the group detects.")
    block_size: BlockSize = setting(16, "Tokens in a KV block.")
    kv_dtype: DtypeOrAuto = setting("auto", "Type of the KV cache; auto follows --dtype.")
    kv_blocks: PositiveInt | None = setting(None, "Blocks in a group's pool. Default: by free memory.")
    max_batch_tokens: Annotated[int, Field(ge=1, le=16384)] | None = setting(
        None, "Most tokens in one step. Default: 256 on CPUs, else 2048."
    )


class EngineSettings(ModelSettings, SideSettings, TimingSettings, DrainSettings):
    dtype: DtypeOrAuto = setting("auto", "Type of the weights; auto follows the checkpoint.")
    quantization: Literal["none", "int8"] = setting("none", "int8 quantizes the weights as they are loaded.")
    kernels: Literal["auto", "avx512_bf16", "avx512_vnni", "avx512", "avx2", "portable", "torch"] = setting(
        "auto", "CPU kernels; auto takes the fastest that this CPU runs."
    )
    max_sequences: PositiveInt = setting(128, "Most sequences that a group runs at once.", le=4096)
    memory: ByteSize | None = setting(None, "Memory to plan with, such as 16GiB. Default: what is free.")
    kv_memory_fraction: Annotated[float, Field(gt=0, le=1)] | None = setting(
        None, "Share for KV of the memory that the weights leave. Default: 0.5 on CPUs, else 0.85."
    )
    compile_cache: str = setting("~/.cache/kvbaton/xla", "Folder in which a TPU keeps compiled programs.")
    cores: str | None = setting(
        None,
        "Cores to compute on, such as 0-3,8. Default: all.",
        pattern=r"^\d{1,4}(-\d{1,4})?(,\d{1,4}(-\d{1,4})?)*$",
    )
    kv_transport: Literal["auto", "tcp", "grpc"] = setting(
        "auto", "auto tries shared memory, then tcp, then grpc."
    )
    transfer_timeout: PositiveFloat = setting(10.0, "Seconds of silence that end a KV transfer.")
    executor: Literal["local", "ray"] = setting("local", "What starts the ranks.")
    ray_address: str | None = setting(None, "HOST:PORT of a Ray cluster, or auto. Default: a private one.")
    start_timeout: PositiveFloat = setting(60.0, "Seconds to wait for room on Ray, or for ranks to meet.")
    collective_interface: str | None = setting(
        None, "Network interface between a group's ranks. Default: that of each node's address."
    )

    @property
    def on_ray(self) -> bool:
        return self.executor == "ray" or self.ray_address is not None


class WorkerSettings(EngineSettings, GrpcServiceSettings):
    threads: PositiveInt | None = setting(None, "Threads for all the ranks. Default: one for each core.")
    devices: str | None = setting(None, "This host's accelerators to use, such as 0,1. Default: the visible.")
    ray_share: float = setting(0.5, "Share of --ray-address's CPUs to take, without --threads.", gt=0, le=1)


class RoutingSettings(ModelSettings, KeySettings, TimingSettings):
    admin_key: Key | None = setting(None, "The key for `kvbaton drain`, `scale` and `update`.")
    served_model_name: str | None = setting(None, "The model's name in the API. Default: MODEL.")
    chat_template: str | None = setting(None, "A Jinja file to use instead of the model's chat template.")
    remote_prefill: Literal["auto", "always"] = setting(
        "auto", "auto lets a decode group compute short prompts, and help when prefill falls behind."
    )
    max_queue: PositiveInt = setting(
        256, "Most requests with no token yet, at a router, for each decode group."
    )
    recovery_timeout: PositiveFloat = setting(30.0, "Seconds that a request waits when no group is left.")
    journal_ttl: PositiveInt = setting(600, "Seconds for which Redis keeps a request after its end.")
    scaling_window: float = setting(
        10.0, "Seconds over which load is averaged. A pool should grow after 2 and shrink after 12.", ge=0.1
    )


class RouterSettings(RoutingSettings, GrpcServiceSettings):
    grpc_port: Port = setting(50051, "gRPC port; 0 takes a free one.")
    prefill_addresses: str = setting("", "Prefill groups to use besides those in Redis, comma-separated.")
    decode_addresses: str = setting("", "Decode groups to use besides those in Redis, comma-separated.")
    launcher_address: str | None = setting(None, "Set by `serve`, for the routers that it starts.")


class GatewaySettings(ServiceSettings, KeySettings, DrainSettings):
    port: Port = setting(8000, "HTTP port; 0 takes a free one.")
    address: str | None = setting(
        None, "Routers' gRPC addresses, comma-separated. Default: those in Redis, else 127.0.0.1:50051."
    )


class ClientSettings(TlsSettings):
    address: str = setting("127.0.0.1:50051", "A router's gRPC address, or several with commas.")
    api_key: Keys = setting((), "The key to show.")


class AdminSettings(ClientSettings):
    admin_key: Key | None = setting(None, "The router's --admin-key.")


class ServeSettings(EngineSettings, RoutingSettings, ServiceSettings):
    redis_url: RedisUrl | None = setting(None, "A Redis for request state. Default: start a private one.")
    port: Port = setting(8000, "HTTP port; 0 takes a free one.")
    grpc_port: Port = setting(50051, "gRPC port; 0 takes a free one.")
    prefill: PrefillSize | None = setting(
        None, "Prefill groups; with 0 the decode groups compute the prompts. Default: 1, if it has devices."
    )
    decode: DecodeSize = setting(1, "Decode groups.")
    routers: PositiveInt = setting(1, "Routers. All but the first take free ports, which the status lists.")
    autoscale: bool = setting(False, "Size the pools by the load and the latency targets.")
    min_prefill: PrefillSize | None = setting(None, "Fewest under --autoscale. Default: --prefill.")
    max_prefill: PrefillSize | None = setting(None, "Most under --autoscale. Default: four times --prefill.")
    min_decode: DecodeSize | None = setting(None, "Fewest under --autoscale. Default: --decode.")
    max_decode: DecodeSize | None = setting(None, "Most under --autoscale. Default: four times --decode.")

    prefill_tp: Degree | None = setting(None, "--tp for the prefill groups.")
    prefill_pp: Degree | None = setting(None, "--pp for the prefill groups.")
    prefill_device: DeviceOrAuto | None = setting(None, "--device for the prefill groups.")
    prefill_block_size: BlockSize | None = setting(None, "--block-size for the prefill groups.")
    prefill_kv_dtype: DtypeOrAuto | None = setting(None, "--kv-dtype for the prefill groups.")
    prefill_kv_blocks: PositiveInt | None = setting(None, "--kv-blocks for the prefill groups.")
    prefill_max_batch_tokens: PositiveInt | None = setting(None, "--max-batch-tokens for the prefill groups.")
    decode_tp: Degree | None = setting(None, "--tp for the decode groups.")
    decode_pp: Degree | None = setting(None, "--pp for the decode groups.")
    decode_device: DeviceOrAuto | None = setting(None, "--device for the decode groups.")
    decode_block_size: BlockSize | None = setting(None, "--block-size for the decode groups.")
    decode_kv_dtype: DtypeOrAuto | None = setting(None, "--kv-dtype for the decode groups.")
    decode_kv_blocks: PositiveInt | None = setting(None, "--kv-blocks for the decode groups.")
    decode_max_batch_tokens: PositiveInt | None = setting(None, "--max-batch-tokens for the decode groups.")

    def side(self, role: RoleName) -> dict[str, Any]:
        """The engine's settings for one pool."""
        own = {name: getattr(self, f"{role}_{name}") for name in SideSettings.model_fields}
        return self.part(EngineSettings) | {name: value for name, value in own.items() if value is not None}
