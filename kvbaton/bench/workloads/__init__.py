"""The workloads. Each makes one run against one server, and returns named measurements."""

from collections.abc import Awaitable, Callable

from kvbaton.bench.client import CompletionsClient
from kvbaton.bench.workloads import arrivals, kernels, prefixes, tasks
from kvbaton.bench.workloads.figures import Measurements
from kvbaton.bench.workloads.options import WorkloadOptions

Workload = Callable[[CompletionsClient, WorkloadOptions], Awaitable[Measurements]]
SHORT_WORKLOADS: dict[str, Workload] = {
    "single": kernels.single,
    "prefill": kernels.prefill,
    "batch": kernels.batch,
    "stall": kernels.stall,
    "hand-off": kernels.hand_off,
    "shared": kernels.shared,
    "long": kernels.long,
    "chat": tasks.chat,
    "edit": tasks.edit,
    "agent": tasks.agent,
    "rollouts": tasks.rollouts,
    "schema": tasks.schema,
}
# These take many samples in one run, so --repeats does not apply to them.
LONG_WORKLOADS: dict[str, Workload] = {
    "goodput": arrivals.goodput,
    "trace": arrivals.trace,
    "turns": prefixes.turns,
    "chat-turns": prefixes.chat_turns,
    "system-prompt": prefixes.system_prompt,
    "latency": kernels.latency,
}
