"""Tells a request that crashes groups from the requests that merely ran beside it.

After a crash, each request of that group samples its next tokens in isolated steps, which hold no other
request. One that crashes groups in such steps is given up.
"""

from dataclasses import dataclass, field

from kvbaton.common.errors import Code, KvbatonError
from kvbaton.common.limits import MAX_ISOLATED_CRASHES
from kvbaton.router.workers.group import Loss

# A faulty request crashes again at the same token, so one isolated token is normally enough. But a dying
# group's last tokens may never have reached the router, so after a second crash more are isolated.
ISOLATED_TOKENS_AT_FIRST, ISOLATED_TOKENS_LATER = 1, 16


def crashes_groups_error() -> KvbatonError:
    message = f"The request crashed {MAX_ISOLATED_CRASHES} groups that ran it alone."
    return KvbatonError(f"{message} Do not send it again.", Code.INTERNAL)


@dataclass
class CrashHistory:
    """Of one request."""

    recoveries: int = 0  # attempts that lost a group in any way
    num_tokens_to_isolate: int = 0  # for its next attempts
    _crashed_groups: set[str] = field(default_factory=set)
    isolated_crashes: int = 0

    def record(self, group_id: str, loss: Loss) -> None:
        self.recoveries += 1
        self.isolated_crashes += loss is Loss.CRASHED_ISOLATED
        if loss is not Loss.DRAINED:
            self._crashed_groups.add(group_id)
            first = len(self._crashed_groups) == 1
            self.num_tokens_to_isolate = ISOLATED_TOKENS_AT_FIRST if first else ISOLATED_TOKENS_LATER

    @property
    def is_the_cause(self) -> bool:
        return self.isolated_crashes >= MAX_ISOLATED_CRASHES
