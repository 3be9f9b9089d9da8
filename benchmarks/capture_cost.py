"""A server's CPU under light traffic with a full --capture, against the same server without one.

Usage: python benchmarks/capture_cost.py [SHARED [KEEP]]

The servers run at once, and get the same requests.
"""

import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

import numpy as np

from callers import bundle_of, cpu_seconds
from guard import Client
from guard.bundle.folder import PROBES, read_bundle
from guard.capture.recorder import CaptureSettings
from servers.launch import Running, launched

RATE, SECONDS = 5, 125  # That spans two of the capture's writes.
EARLIER = (CaptureSettings.rows, 10 * CaptureSettings.rows)  # The rows that each has had that day.
_BATCH_ROWS = 100
_SETTLING_SECONDS = 5


@contextmanager
def serving(bundle: Path, *flags: object) -> Iterator[tuple[Running, Client]]:
    """A server, and a client of it."""
    with launched("guard", bundle.resolve(), *flags) as server, Client(server.address) as client:
        yield server, client


def main(bundle: Path) -> None:
    row = read_bundle(bundle).arrays(PROBES)["input"][:1]
    with ExitStack() as stack:
        servers = {"no capture": stack.enter_context(serving(bundle))}
        for rows in EARLIER:
            folder = stack.enter_context(tempfile.TemporaryDirectory())
            _, client = server = stack.enter_context(serving(bundle, "--capture", folder))
            servers[f"capture after {rows:,} rows"] = server
            for _ in range(rows // _BATCH_ROWS):
                client.predict(np.repeat(row, _BATCH_ROWS, axis=0))
        for _, client in servers.values():
            client.predict(row)
        time.sleep(_SETTLING_SECONDS)

        requests, rng = round(RATE * SECONDS), np.random.default_rng(0)
        before = {name: cpu_seconds(running) for name, (running, _) in servers.items()}
        clients, start = [client for _, client in servers.values()], time.monotonic()
        turns = np.concatenate([rng.permutation(len(clients)) for _ in range(requests)])
        for count, turn in enumerate(turns):
            time.sleep(max(0, start + count * SECONDS / len(turns) - time.monotonic()))
            clients[turn].predict(row)
        used = {name: cpu_seconds(running) - before[name] for name, (running, _) in servers.items()}
    for name, seconds in used.items():
        ratio = seconds / used["no capture"]
        print(f"{name:<28} {seconds / requests * 1e3:6.2f} ms a request  {ratio:5.2f} times")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name:
        main(bundle_of("resnet_2b", Path(sys.argv[2] if sys.argv[2:] else name)))
