"""Starting a server of a bundle's model in its own environment, and waiting until it answers."""

import json
import os
import socket
import subprocess
import sys
import sysconfig
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import grpc

from guard.bundle.folder import MODEL, PROBES, read_bundle
from guard.protocol.grpc_codec import encode_request
from guard.protocol.infer_types import InferRequest, Tensor
from guard.protocol.messages import MODEL_INFER
from guard.tensors import Array

HERE = Path(__file__).resolve().parent
PEERS = HERE.parents[1] / ".peers"  # The Makefile installs them.
_START_SECONDS = 90


class Ports(NamedTuple):
    grpc: int
    http: int


class Running(NamedTuple):
    address: str
    pid: int
    http: str  # The plain server has no REST.


def request_for(bundle: Path, batch: Array | None = None) -> InferRequest:
    """Of these rows, or else one of the probes."""
    contents = read_bundle(bundle)
    rows = contents.arrays(PROBES)["input"][:1] if batch is None else batch
    return InferRequest(bundle.name, [Tensor.of(contents.manifest.model.input.name, rows)])


@contextmanager
def launched(
    kind: str,
    bundle: Path,
    *flags: object,
    core: int | None = None,
    tree: Path | None = None,
    request: InferRequest | None = None,
) -> Iterator[Running]:
    """A server of one of the kinds in `_COMMANDS`, which serves under the bundle's name.

    `tree` holds the packages of another revision, to run in place of the installed ones. It is up
    once it answers `request`, which is one of the probes unless it is given.
    """
    ports = _free_ports()
    grpc_address, http_address = (f"127.0.0.1:{port}" for port in ports)
    paths = [*filter(None, [tree]), HERE.parent, *(PEERS / kind).glob("lib/*/site-packages")]
    environment = os.environ | {
        "PEER_MODEL": str(bundle / MODEL),
        "PEER_NAME": bundle.name,
        "PYTHONPATH": os.pathsep.join(map(str, paths)),
    }
    if kind == "triton":  # Its Python backend embeds the interpreter.
        libraries = f"{sysconfig.get_config_var('LIBDIR')}:{paths[-1]}/nvidia_pytriton.libs"
        environment |= {"LD_LIBRARY_PATH": libraries, "PYTHONHOME": sys.base_prefix}
    with tempfile.TemporaryDirectory() as folder, Path(folder, "log").open("w+") as log:
        pinning = [] if core is None else ["taskset", "-c", core]
        command = list(map(str, [*pinning, *_COMMANDS[kind](bundle, ports, Path(folder)), *flags]))
        with subprocess.Popen(
            command, cwd=folder, env=environment, stdout=log, stderr=log
        ) as process:
            try:
                if not _comes_up(
                    grpc_address, encode_request(request or request_for(bundle)), process
                ):
                    raise RuntimeError(f"{kind} did not start:\n{Path(log.name).read_text()}")
                yield Running(grpc_address, process.pid, http_address)
            finally:
                process.terminate()


def _comes_up(address: str, payload: bytes, process: subprocess.Popen[bytes]) -> bool:
    deadline = time.monotonic() + _START_SECONDS
    while process.poll() is None and time.monotonic() < deadline:
        with grpc.insecure_channel(address) as channel:
            call: grpc.UnaryUnaryMultiCallable[bytes, bytes] = channel.unary_unary(MODEL_INFER)
            try:
                call(payload, timeout=10)
            except grpc.RpcError:
                time.sleep(0.2)
            else:
                return True
    return False


def _free_ports() -> Ports:
    with socket.create_server(("127.0.0.1", 0)) as a, socket.create_server(("127.0.0.1", 0)) as b:
        return Ports(a.getsockname()[1], b.getsockname()[1])


def _mlserver(bundle: Path, ports: Ports, folder: Path) -> list[object]:
    listeners = {"host": "127.0.0.1", "grpc_port": ports.grpc, "http_port": ports.http}
    tuning = {"debug": False, "parallel_workers": 0, "metrics_endpoint": None}
    model = {"name": bundle.name, "implementation": "servers.on_mlserver.OnnxModel"}
    (folder / "settings.json").write_text(json.dumps(listeners | tuning))
    (folder / "model-settings.json").write_text(json.dumps(model))
    return [PEERS / "mlserver/bin/mlserver", "start", folder]


def _triton(bundle: Path, ports: Ports, folder: Path) -> list[object]:
    (home,) = (PEERS / "triton").glob("lib/*/site-packages/pytriton/tritonserver")
    model, spec = folder / "models" / bundle.name, read_bundle(bundle).manifest.model
    (model / "1").mkdir(parents=True)
    (model / "1/model.py").write_text(  # It ignores PYTHONPATH.
        f"import sys; sys.path[:0] = {[str(HERE.parent), str(home.parents[1])]}\n"
        "from servers.on_triton import TritonPythonModel\n"
    )
    (backend := folder / "backends/python").mkdir(parents=True)
    stubs = home / "python_backend_stubs" / sysconfig.get_python_version()
    for file in (*(home / "backends/python").iterdir(), *stubs.iterdir()):
        (backend / file.name).symlink_to(file)
    tensors = (
        f'{side} {{ name: "{t.name}" data_type: TYPE_FP32 dims: {list(t.row_shape)} }}\n'
        for side, t in (("input", spec.input), ("output", spec.outputs[0]))
    )
    batching = "max_batch_size: 256 dynamic_batching {} instance_group { kind: KIND_CPU }"
    (model / "config.pbtxt").write_text(f'backend: "python" {batching}\n{"".join(tensors)}')
    return [
        home / "bin/tritonserver",
        *(f"--model-repository={model.parent}", f"--backend-directory={backend.parent}"),
        *("--grpc-address=127.0.0.1", f"--grpc-port={ports.grpc}"),
        *("--http-address=127.0.0.1", f"--http-port={ports.http}", "--allow-metrics=false"),
    ]


_COMMANDS: dict[str, Callable[[Path, Ports, Path], list[object]]] = {
    "guard": lambda bundle, ports, _: [
        *(sys.executable, "-m", "guard", "serve", bundle, "--metrics-port", 0),
        *("--port", ports.grpc, "--http-port", ports.http),
    ],
    "plain": lambda _, ports, __: [sys.executable, "-m", "servers.plain", ports.grpc],
    "forwarding": lambda _, ports, __: [sys.executable, "-m", "servers.forwarding", ports.grpc],
    "kserve": lambda _, ports, __: [PEERS / "kserve/bin/python", "-m", "servers.on_kserve", *ports],
    "mlserver": _mlserver,
    "triton": _triton,
}
