"""The devices that --device may name."""

from guard.errors import GuardError, quote

DEVICES = ("cpu", "cuda")


def check_device(name: str) -> None:
    if name not in DEVICES:
        raise GuardError(f"--device is {quote(name)}; give cpu or cuda")
