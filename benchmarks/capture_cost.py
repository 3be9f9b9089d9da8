"""A server's CPU under light traffic with a full --capture, against the same server without one.

Both run at once and get the same requests. The default span covers two of the capture's writes.
"""

import argparse
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

import numpy as np

from guard import Client
from guard.bundle.folder import PROBES, read_bundle
from guard.capture.recorder import CaptureSettings
from servers.launch import launched

_BATCH_ROWS = 100
_SETTLING_SECONDS = 5


@contextmanager
def serving(bundle: Path, *flags: object) -> Iterator[tuple[int, Client]]:
    """A server's process id, and a client of it."""
    with launched("guard", bundle.resolve(), *flags) as server, Client(server.address) as client:
        yield server.pid, client


def cpu_seconds(pid: int) -> float:
    """By the scheduler's own count, since the usual one moves in steps of 10 ms."""
    threads = Path(f"/proc/{pid}/task").glob("*/schedstat")
    return sum(int(each.read_text().split()[0]) for each in threads) / 1e9


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("bundle", type=Path)
    parser.add_argument("--rate", type=float, default=5, help="requests a second")
    parser.add_argument("--seconds", type=float, default=125)
    parser.add_argument(
        "--earlier",
        type=int,
        nargs="+",
        default=[CaptureSettings.rows, 10 * CaptureSettings.rows],
        help="for each server with a capture, the rows that it has had that day",
    )
    asked = parser.parse_args()
    row = read_bundle(asked.bundle).arrays(PROBES)["input"][:1]
    with ExitStack() as stack:
        servers = {"no capture": stack.enter_context(serving(asked.bundle))}
        for rows in asked.earlier:
            folder = stack.enter_context(tempfile.TemporaryDirectory())
            _, client = server = stack.enter_context(serving(asked.bundle, "--capture", folder))
            servers[f"capture after {rows:,} rows"] = server
            for _ in range(rows // _BATCH_ROWS):
                client.predict(np.repeat(row, _BATCH_ROWS, axis=0))
        for _, client in servers.values():
            client.predict(row)
        time.sleep(_SETTLING_SECONDS)

        requests, rng = round(asked.rate * asked.seconds), np.random.default_rng(0)
        before = {name: cpu_seconds(pid) for name, (pid, _) in servers.items()}
        clients, start = [client for _, client in servers.values()], time.monotonic()
        turns = np.concatenate([rng.permutation(len(clients)) for _ in range(requests)])
        for count, turn in enumerate(turns):
            time.sleep(max(0, start + count * asked.seconds / len(turns) - time.monotonic()))
            clients[turn].predict(row)
        used = {name: cpu_seconds(pid) - before[name] for name, (pid, _) in servers.items()}
    for name, seconds in used.items():
        ratio = seconds / used["no capture"]
        print(f"{name:<28} {seconds / requests * 1e3:6.2f} ms a request  {ratio:5.2f} times")


if __name__ == "__main__":
    main()
