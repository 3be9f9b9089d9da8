"""What `guard serve` was told. docs/commands.md explains each."""

from dataclasses import dataclass

from guard.backends.upstream import Headers
from guard.capture.recorder import CaptureSettings
from guard.tls import Tls


@dataclass(frozen=True)
class UpstreamSettings:
    address: str
    tls: Tls | None = None
    server_name: str | None = None
    probe_headers: Headers = ()


@dataclass(frozen=True)
class Settings:
    host: str = "127.0.0.1"
    port: int = 8001
    metrics_port: int = 8002
    max_message_mb: int = 256
    max_in_flight: int = 4096
    device: str = "cpu"
    probe_seconds: float = 30
    probe_tolerance: float = 0.002
    watch: bool = False
    drain_seconds: float = 0
    tls: Tls | None = None
    upstream: UpstreamSettings | None = None
    capture: CaptureSettings | None = None
