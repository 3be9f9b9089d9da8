"""Listening sockets, the errors of binding them, and how many connections they may take."""

import contextlib
import socket

from guard.errors import GuardError

BACKLOG = 4096
MAX_CONNECTIONS = 10_000  # On each port.
_EVERY_ADDRESS = "::"
_OWN_FILES = 128  # For bundles, logs, captures and the metrics port.
_LEAST_CONNECTIONS = 16


def address_of(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def listen(host: str, port: int, flag: str) -> socket.socket:
    """A listening socket. An error names the `flag` that sets the port.

    `::` is every address of both families, or of IPv4 on a machine without IPv6, as in gRPC.
    """
    both = host == _EVERY_ADDRESS and socket.has_dualstack_ipv6()
    usable = "0.0.0.0" if host == _EVERY_ADDRESS and not both else host  # noqa: S104
    try:
        family, *_, address = socket.getaddrinfo(usable, port, type=socket.SOCK_STREAM)[0]
        return socket.create_server(address, family=family, backlog=BACKLOG, dualstack_ipv6=both)
    except (OSError, UnicodeError) as error:
        cause = str(getattr(error, "strerror", None) or error).partition(" (while")[0]
        raise GuardError(
            f"cannot listen on {address_of(host, port)}: {cause}; choose another {flag} or --host"
        ) from error


def connections_for_each(users: int) -> int:
    """Raise the soft limit on open files, and share it out among that many ports or upstreams."""
    import resource  # Windows has none.

    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = _OWN_FILES + users * MAX_CONNECTIONS
    if soft == resource.RLIM_INFINITY or soft >= wanted:
        return MAX_CONNECTIONS
    allowed = wanted if hard == resource.RLIM_INFINITY else min(wanted, hard)
    with contextlib.suppress(OSError, ValueError):  # macOS may allow fewer than it says.
        resource.setrlimit(resource.RLIMIT_NOFILE, (allowed, hard))
        soft = allowed
    return max(_LEAST_CONNECTIONS, (soft - _OWN_FILES) // users)


def check_free(host: str, port: int, flag: str) -> None:
    """Raise `GuardError` if a port cannot be bound. gRPC itself does not say why it could not."""
    listen(host, port, flag).close()
