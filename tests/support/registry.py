"""A router's registry, with groups that exist only as their reports."""

from kvbaton.protos.v1.types_pb2 import ROLE_DECODE, ROLE_PREFILL, GroupInfo, Load
from kvbaton.protos.v1.worker_pb2 import Report
from kvbaton.router.workers.registry import WorkerRegistry
from tests.support.engine import ONE_PART


def simulated_registry(prefill, decode, max_model_lens=(32_768,)):
    registry = WorkerRegistry({}, lambda tp, pp: ONE_PART)
    for number, role in enumerate([ROLE_PREFILL] * prefill + [ROLE_DECODE] * decode):
        info = GroupInfo(id=str(number), role=role, block_size=16, kv_blocks_total=30_000)
        info.max_tokens = max_model_lens[number % len(max_model_lens)]
        info.fingerprint.update(weights="old", quantization="none")
        registry.add(Report(info=info, load=Load(prompt_speed=20_000)))
    return registry
