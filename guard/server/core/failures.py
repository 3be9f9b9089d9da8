"""The status that each failure gets, by gRPC's names. Our own exceptions never reach a client."""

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
    if isinstance(error, errors.UpstreamError):
        return error.code
    if isinstance(error, errors.GuardError):
        return _CODES.get(type(error), "INVALID_ARGUMENT")
    return "INTERNAL"


def details(error: Exception) -> str:
    """An upstream's are passed on as they came. A failure of ours is logged here."""
    if isinstance(error, errors.GuardError):
        return str(error)
    log.error("a request failed", exc_info=error)
    return "internal error; see the server's log"
