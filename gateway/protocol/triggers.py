"""An edit of the history that kvbaton does not make is accepted until it would take effect."""

from kvbaton.common.errors import KvbatonError


def check_trigger(count: int, trigger: int | None, unit: str) -> None:
    if trigger is not None and count > trigger:
        raise KvbatonError(
            f"The prompt has {count} {unit}, and context_management asks to shorten it above {trigger}. "
            "That is not supported. Shorten the conversation, or leave the edit out.",
            param="context_management",
        )
