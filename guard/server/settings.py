"""The server's settings, checked against each other. `guard serve --help` describes each."""

from dataclasses import dataclass, field
from urllib.parse import SplitResult, urlsplit

from guard.capture.recorder import CaptureSettings
from guard.errors import GuardError, quote
from guard.server.core.actions.policy import ActionSettings
from guard.server.core.models import ModelSettings
from guard.tls import Tls

_REST_SCHEMES = ("http://", "https://")
_DEFAULT_PORTS = {"http": 80, "https": 443}
# The other names by which a listener on each address is reached.
_LOCAL_NAMES = {
    "localhost": ("127.0.0.1",),
    "127.0.0.1": ("localhost",),
    "0.0.0.0": ("localhost", "127.0.0.1"),  # noqa: S104
    "::": ("localhost", "127.0.0.1", "::1", "0.0.0.0"),  # noqa: S104
}


@dataclass(frozen=True)
class UpstreamSettings:
    """How a sidecar reaches the model server that it stands in front of."""

    address: str
    tls: Tls | None = None
    server_name: str | None = None
    protocol: str = "v2"

    def __post_init__(self) -> None:
        if not (self.address.startswith("unix:") or self._is_valid()):
            raise GuardError(
                f"--upstream is {quote(self.address)}; give its gRPC port as HOST:PORT, or its "
                "REST port as http://HOST:PORT"
            )
        if self.protocol == "v1" and not self.is_rest:
            raise GuardError("--upstream-protocol v1 is REST; give --upstream http://HOST:PORT")
        if self.tls is not None and self.address.lower().startswith("http://"):
            raise GuardError("the upstream's TLS flags do nothing for http://; give https://")

    @property
    def is_rest(self) -> bool:
        return self.address.lower().startswith(_REST_SCHEMES)

    def is_at(self, host: str, port: int) -> bool:
        """Whether the upstream is this local listener, as far as shows without a resolver."""
        if self.address.startswith("unix:"):
            return False
        parts = self._parts()
        host = host.strip("[]").lower()
        return (parts.port or _DEFAULT_PORTS[parts.scheme]) == port and (
            parts.hostname in (host, *_LOCAL_NAMES.get(host, ()))
        )

    def _parts(self) -> SplitResult:
        return urlsplit(self.address if self.is_rest else f"//{self.address}")

    def _is_valid(self) -> bool:
        try:
            parts = self._parts()
            port = parts.port
        except ValueError:
            return False
        if not self.is_rest:
            return bool(parts.hostname and port and not parts.path)
        return bool(parts.hostname) and port != 0 and not (parts.query or parts.username)


@dataclass(frozen=True)
class Settings:
    """Everything that `guard serve` was told, apart from its bundles."""

    host: str = "127.0.0.1"
    port: int = 8001
    http_port: int | None = None
    metrics_port: int = 8002
    max_message_mb: int = 256
    max_in_flight: int = 4096
    max_memory_mb: int | None = None
    drain_seconds: float = 0
    tls: Tls | None = None
    upstream: UpstreamSettings | None = None
    capture: CaptureSettings | None = None
    models: ModelSettings = field(default_factory=ModelSettings)
    actions: ActionSettings = field(default_factory=ActionSettings)

    def __post_init__(self) -> None:
        listeners = {
            "--port": self.port,
            "--http-port": self.http_port,
            "--metrics-port": self.metrics_port,
        }
        taken: dict[int, str] = {}
        for flag, port in listeners.items():
            if not port:
                continue
            if taken.setdefault(port, flag) != flag:
                raise GuardError(f"{taken[port]} and {flag} are both {port}; change one")
            if self.upstream is not None and self.upstream.is_at(self.host, port):
                raise GuardError(
                    f"the upstream {self.upstream.address} is the guard's own {flag}, so it would "
                    "call itself; give the model server or the guard another port"
                )
