"""Peak memory under many large requests at once, and stalls while a large bundle is swapped in.

Usage: python benchmarks/serving_memory.py [SHARED [KEEP]]

Exits 1 if the server passes --max-memory-mb, a request ends in another way than answered or refused
as exhausted, or a liveness check takes over a quarter of a second.
"""

import hashlib
import sys
import tempfile
import time
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

import grpc
import numpy as np
import onnx
from onnx import helper, numpy_helper

from callers import Target, bundle_of, outcomes, waves
from guard.bundle.folder import MODEL, Bundle, read_bundle, sharing_weights, write_bundle
from guard.protocol.messages import INFERENCE_SERVICE
from servers.launch import launched, request_for
from transports import binary_rest, json_rest, streams, unary

LIMIT_MB = 512
CALLS = 40
ROWS = 1465  # 18 MB as float32, as a fifth of them are in JSON.
WAVES = 2
WIDE = 7000  # A square matrix of float32 with this side is 187 MiB.
MAX_STALL_SECONDS = 0.25


def peak_mb(pid: int) -> float:
    status = Path(f"/proc/{pid}/status").read_text()
    return int(status.split("VmHWM:")[1].split()[0]) / 1024


def under_large_requests(bundle: Path) -> bool:
    x = np.random.default_rng(0).uniform(-1.9, 2, (ROWS, 3, 32, 32)).astype(np.float32)
    met = True
    print(f"{WAVES} waves of {CALLS} calls of 18 MB, with --max-memory-mb {LIMIT_MB}")
    with launched("guard", bundle) as upstream:
        for title, transport, rows, flags in [
            ("embedded, gRPC", unary, ROWS, []),
            ("embedded, streams", streams, ROWS, []),
            ("embedded, binary REST", binary_rest, ROWS, []),
            ("embedded, JSON", json_rest, ROWS // 5, []),
            ("sidecar, gRPC", unary, ROWS, ["--upstream", upstream.address]),
            ("sidecar, binary REST", binary_rest, ROWS, ["--upstream", f"http://{upstream.http}"]),
            ("sidecar, REST to gRPC", binary_rest, ROWS, ["--upstream", upstream.address]),
        ]:
            with launched("guard", bundle, "--max-memory-mb", LIMIT_MB, *flags) as server:
                request = request_for(bundle, x[:rows])
                took = outcomes(Target(server, transport), request, waves(CALLS, WAVES * CALLS))
                peak = peak_mb(server.pid)
            counts = {status: len(seconds) for status, seconds in sorted(took.items())}
            print(f"{title:24} peak {peak:4.0f} MiB  {counts}", flush=True)
            met &= peak <= LIMIT_MB and "OK" in counts and {*counts} <= {"OK", "RESOURCE_EXHAUSTED"}
    return met


def widened(bundle: Bundle) -> Bundle:
    """The same logits from a model of 187 MiB, whose large layer adds 0 to them."""
    model = onnx.load_model_from_string(bundle.files[MODEL])
    graph = model.graph
    logits = bundle.manifest.model.logits_tensor
    (last,) = (node for node in graph.node if logits in node.output)
    last.output[0] = "own"
    rng = np.random.default_rng(0)
    weights = [rng.normal(size=(10, WIDE)), rng.normal(size=(WIDE, WIDE)), np.zeros((WIDE, 10))]
    for layer, weight in enumerate(weights):
        graph.initializer.append(numpy_helper.from_array(weight.astype(np.float32), f"w{layer}"))
        source = f"wide{layer - 1}" if layer else "own"
        graph.node.append(helper.make_node("MatMul", [source, f"w{layer}"], [f"wide{layer}"]))
    graph.node.append(helper.make_node("Add", ["own", "wide2"], [logits]))
    whole = {name: bundle.graph(name) or content for name, content in bundle.files.items()}
    files = sharing_weights({**whole, MODEL: model.SerializeToString()})
    hashes = {name: hashlib.sha256(content).hexdigest() for name, content in files.items()}
    return Bundle(replace(bundle.manifest, sha256=hashes), files)


def while_swapping(bundle: Path) -> bool:
    with ExitStack() as stack:
        path = Path(stack.enter_context(tempfile.TemporaryDirectory()), bundle.name)
        write_bundle(read_bundle(bundle), path)
        server = stack.enter_context(launched("guard", path, "--watch"))
        channel = stack.enter_context(grpc.insecure_channel(server.address))
        live: grpc.UnaryUnaryMultiCallable[bytes, bytes] = channel.unary_unary(
            f"/{INFERENCE_SERVICE}/ServerLive"
        )
        live(b"")
        before = peak_mb(server.pid)
        write_bundle(widened(read_bundle(bundle)), path)
        took = []
        end = time.monotonic() + 6
        while time.monotonic() < end:
            start = time.perf_counter()
            live(b"", timeout=10)
            took.append(time.perf_counter() - start)
            time.sleep(0.005)
        grown = peak_mb(server.pid) - before
    print(
        f"swapping in 187 MiB: ServerLive took at most {1e3 * max(took):.0f} ms, and the peak "
        f"grew by {grown:.0f} MiB"
    )
    return max(took) <= MAX_STALL_SECONDS and grown > 187


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name:
        resnet = bundle_of("resnet_2b", Path(sys.argv[2] if sys.argv[2:] else name).resolve())
        sys.exit(not all([while_swapping(resnet), under_large_requests(resnet)]))
