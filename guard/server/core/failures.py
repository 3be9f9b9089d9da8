"""The status of each failure, by gRPC's names, which REST and the metrics also go by.

The text of an unexpected exception never reaches a client. Its stack goes to the log.
"""

import logging

from guard import errors

log = logging.getLogger(__name__)

OVERLOADED = "RESOURCE_EXHAUSTED"


class ForbiddenError(errors.GuardError):
    """The operator's settings do not allow this call."""


class UnavailableError(errors.GuardError):
    """The request cannot be guarded at present; the same one may succeed later."""


_CODES = {
    ForbiddenError: "PERMISSION_DENIED",
    UnavailableError: "UNAVAILABLE",
    errors.UnknownModelError: "NOT_FOUND",
    errors.OverloadedError: OVERLOADED,
    errors.TooLargeError: OVERLOADED,
    errors.StoppingError: "UNAVAILABLE",
    errors.DeadlineError: "DEADLINE_EXCEEDED",
    errors.UnreadError: "CANCELLED",
    errors.RejectedError: "FAILED_PRECONDITION",
}


def status_code(error: Exception) -> str:
    """The name of an error's gRPC status. A `GuardError` is the caller's fault unless listed."""
    if isinstance(error, errors.UpstreamError):
        return error.code
    if isinstance(error, errors.GuardError):
        return _CODES.get(type(error), "INVALID_ARGUMENT")
    return "INTERNAL"


def details(error: Exception) -> str:
    """The message for the client. A fault of ours is logged here, and gets a fixed message."""
    if isinstance(error, errors.GuardError):
        return str(error)
    log.error("a request failed", exc_info=error)
    return "internal error; see the server's log"
