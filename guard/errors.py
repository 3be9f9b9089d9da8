"""The caller's errors. Any other exception is our bug, and its text never reaches a client."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

_QUOTE_LIMIT = 80


class GuardError(Exception):
    """Bad input or usage. The message is one line that names the cause and the remedy."""


class ShapeError(GuardError):
    """An input does not have the calibrated shape."""


class UnknownModelError(GuardError):
    """A request names a model that is not served."""


class OverloadedError(GuardError):
    """The server is at its limit; the same request may succeed later."""


class StoppingError(GuardError):
    """The server is shutting down, and did not take the request."""

    def __init__(self) -> None:
        super().__init__("the server is stopping, and did not take this request; retry it")


class DeadlineError(GuardError):
    """The caller's deadline passed before the answer was ready."""

    def __init__(self) -> None:
        super().__init__(
            "the deadline passed before the answer was ready; allow more time, or send fewer rows"
        )


class TooLargeError(OverloadedError):
    """The request is over a limit on size, so it will never succeed."""


class UnreadError(GuardError):
    """The request never arrived whole."""


class RejectedError(GuardError):
    """The request has flagged rows, and --on-brittle is reject."""


class UpstreamError(GuardError):
    """An upstream's own failure, or one to reach it. `code` names its gRPC status."""

    def __init__(
        self,
        code: str,
        details: str,
        headers: Sequence[tuple[str, str | bytes]] = (),
        trailers: Sequence[tuple[str, str | bytes]] = (),
        http: tuple[int, bytes] | None = None,
    ) -> None:
        super().__init__(details)
        self.code = code
        self.headers = headers
        self.trailers = trailers
        self.http = http  # A REST upstream's status and body.


def printable(text: object) -> str:
    """Replace each character that a terminal would not show with a question mark."""
    return "".join(c if c.isprintable() else "?" for c in str(text))


def one_line(text: object) -> str:
    """Flatten the line breaks and control characters in another program's message."""
    return printable(" ".join(str(text).split()))


def quote(value: object) -> str:
    """A caller's value, escaped and cut short enough for a gRPC status."""
    shown = repr(value)
    return shown if len(shown) <= _QUOTE_LIMIT else f"{shown[:_QUOTE_LIMIT]}..."


@contextmanager
def needs_extra(extra: str) -> Iterator[None]:
    """Turn a missing library, in the block's imports, into the command that installs it."""
    try:
        yield
    except ModuleNotFoundError as error:
        missing = (error.name or "").partition(".")[0]
        if missing in ("", "guard", "calibration"):
            raise
        raise GuardError(
            f"{missing} is not installed; run: pip install 'margin-guard[{extra}]'"
        ) from error
