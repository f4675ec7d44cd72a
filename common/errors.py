"""The one error type, which maps to a gRPC status, an HTTP status and a command's exit message."""

from collections.abc import Iterable
from enum import Enum

from pydantic import ValidationError

from kvbaton.common.limits import MAX_ISOLATED_CRASHES, MAX_LOGPROBS


class Code(Enum):
    """The names are those of gRPC's status codes."""

    INVALID_ARGUMENT = "invalid_argument"
    FAILED_PRECONDITION = "failed_precondition"
    UNAUTHENTICATED = "unauthenticated"
    PERMISSION_DENIED = "permission_denied"
    NOT_FOUND = "not_found"
    ALREADY_EXISTS = "already_exists"
    ABORTED = "aborted"
    CANCELLED = "cancelled"
    RESOURCE_EXHAUSTED = "resource_exhausted"
    UNAVAILABLE = "unavailable"
    DEADLINE_EXCEEDED = "deadline_exceeded"
    INTERNAL = "internal"

    @property
    def http_status(self) -> int:
        return {
            Code.INVALID_ARGUMENT: 400,
            Code.FAILED_PRECONDITION: 400,
            Code.UNAUTHENTICATED: 401,
            Code.PERMISSION_DENIED: 403,
            Code.NOT_FOUND: 404,
            Code.ALREADY_EXISTS: 409,
            Code.ABORTED: 409,
            Code.CANCELLED: 499,
            Code.RESOURCE_EXHAUSTED: 429,
            Code.UNAVAILABLE: 503,
            Code.DEADLINE_EXCEEDED: 504,
            Code.INTERNAL: 500,
        }[self]


class KvbatonError(Exception):
    """A failure whose message names its cause and, where there is one, the fix."""

    def __init__(
        self,
        message: str,
        code: Code = Code.INVALID_ARGUMENT,
        param: str | None = None,
        retry_after: int | None = None,
    ) -> None:
        super().__init__(message)
        self.message = message
        self.code = code
        self.param = param
        self._retry_after = retry_after

    @property
    def retry_after(self) -> int | None:
        """Seconds to wait before retrying the same request, or None if a retry would not help."""
        return self._retry_after or 1 if self.code in (Code.RESOURCE_EXHAUSTED, Code.UNAVAILABLE) else None


def stopping() -> KvbatonError:
    return KvbatonError("The server is stopping. Send the request again, to another.", Code.UNAVAILABLE)


def crashes_routers_error() -> KvbatonError:
    message = f"The request crashed {MAX_ISOLATED_CRASHES} routers that started it alone."
    return KvbatonError(f"{message} Do not send it again.", Code.INTERNAL)


def unknown_model(name: str, served: list[str]) -> KvbatonError:
    names = ", ".join(served[:8]) + (" and more" if len(served) > 8 else "")
    return KvbatonError(
        f"The model {excerpt(name)} does not exist. This mesh serves {names}.", Code.NOT_FOUND, "model"
    )


def too_many_logprobs() -> KvbatonError:
    most = f"A request may give {MAX_LOGPROBS:,} logprobs, alternatives and echoed tokens included."
    return KvbatonError(f"{most} Ask for fewer prompts, choices, tokens or alternatives.", param="logprobs")


def excerpt(value: object) -> str:
    """Formats a user's value for an error message: short, on one line, and safe to encode."""
    text = repr(value)
    return text if len(text) <= 80 else f"{text[:77]}..."


def one_of(names: Iterable[object]) -> str:
    *rest, last = map(str, names)
    return f"{', '.join(rest)} or {last}" if rest else last


def first_cause(error: BaseException) -> BaseException:
    """The error itself, or the first one inside it if it is from a TaskGroup."""
    return first_cause(error.exceptions[0]) if isinstance(error, BaseExceptionGroup) else error


def first_validation_error(error: ValidationError) -> tuple[str, str]:
    """The field that failed validation, and why."""
    problem = error.errors()[0]
    return ".".join(map(str, problem["loc"])), problem["msg"].removeprefix("Value error, ")
