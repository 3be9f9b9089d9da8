"""Every name that a user's program can depend on, read off the running product.

It uses only public interfaces, so that it runs on any release. At a release, save what it prints
as tests/fixtures/released-VERSION.txt: `PYTHONPATH=tests python -m support.surface`.
"""

import contextlib
import dataclasses
import inspect
import io
import json
import re
import shutil
import tempfile
from pathlib import Path

import grpc
import numpy as np
import yaml
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import (
    ProtoReflectionDescriptorDatabase,
)
from prometheus_client.parser import text_string_to_metric_families
from tritonclient.grpc import service_pb2 as pb

import calibration
import guard
from guard.cli import main
from support.graphs import linear_model, random_linear, random_rows, save
from support.running import eventually, fetch, serving
from support.wire import call, infer_request


def surface(folder):
    """One line for each name."""
    weight, bias = random_linear(classes=5)
    x = random_rows(700)
    np.savez(folder / "data.npz", x=x, y=(x @ weight + bias).argmax(1))
    save(linear_model(weight, bias), folder)
    with contextlib.chdir(folder):
        return sorted({*python_names(), *flags(), *files(), *served(x), *rules()})


def command(*arguments):
    with contextlib.redirect_stdout(io.StringIO()) as out, contextlib.suppress(SystemExit):
        main(list(arguments))
    return out.getvalue()


def python_names():
    for package in (guard, calibration):
        for name in package.__all__:
            value, path = getattr(package, name), f"{package.__name__}.{name}"
            yield f"python {path}"
            if inspect.isfunction(value) or dataclasses.is_dataclass(value) or name == "Client":
                yield from parameters(path, value)
            for member, function in inspect.getmembers(value, inspect.isroutine):
                if inspect.isclass(value) and member in vars(value) and member[0] != "_":
                    yield f"python {path}.{member}"
                    yield from parameters(f"{path}.{member}", function)


def parameters(path, function):
    for place, each in enumerate(inspect.signature(function).parameters.values()):
        if each.kind is each.VAR_KEYWORD:
            (keywords,) = each.annotation.__args__
            yield from (f"python {path}({name}=)" for name in keywords.__annotations__)
        else:
            default = "" if each.default is each.empty else f"={each.default!r}"
            position = f"{place}: " if each.kind is each.POSITIONAL_OR_KEYWORD else ""
            yield f"python {path}({position}{each.name}{default})"
            yield f"python {path}({position}{each.name})"  # So a default may be added.


def flags():
    for name in re.findall(r"^  ([a-z-]+)  ", command("--help").split("Commands:")[1], re.M):
        text = command(name, "--help")
        yield f"command {re.search(r'Usage: (.*)', text)[1]}"
        for line in re.findall(r"^  (-.*?)(?:  |$)", text, re.M):
            for flag in re.findall(r"(?<![\w\[])--?[a-z][a-z-]*", line):
                yield f"flag {name} {flag}"
            for choices in re.findall(r"\[([a-z0-9|]+)\]", line):
                yield from (f"flag {name} {flag} {choice}" for choice in choices.split("|"))
        yield from (f"variable {each}" for each in re.findall(r"GUARD_\w+", text))


def keys(path, value):
    yield path
    for item in value if isinstance(value, list) else ():
        yield from keys(f"{path}[]", item)
    for key, item in value.items() if isinstance(value, dict) else ():
        yield from keys(f"{path}.{key}", item)


def files():
    job = ["model.onnx", "data.npz"]
    outputs = {
        "calibrate": ["--eps=0.1", "--scorer=cascade", "--min-tau=0", "-o", "linear"],
        "margins": ["--limit=9", "--save-examples", "-o", "margins.npz"],
        "robust-accuracy": ["--eps=0.1", "--limit=30"],
    }
    for name, arguments in outputs.items():
        yield from keys(f"json {name}", json.loads(command(name, *job, *arguments, "--json")))
    command("margins", *job, "--limit=9", "-o", "margins.csv")
    command("margins", *job, "--limit=2", "--method=clever", "-o", "clever.csv")
    command("score", "linear", "data.npz", "-o", "scores.csv")
    command("score", "linear", "data.npz", "-o", "scores.npz")
    Path("capture").mkdir()
    audit = ["audit", "linear", "data.npz", "--limit=99", "--metrics-file=capture/audit.prom"]
    yield from keys("json audit", json.loads(command(*audit, "--json")))
    yield from keys("json score", json.loads(command("score", "linear", "data.npz", "--json")))
    yield from keys("json manifest", json.loads(Path("linear/manifest.json").read_text()))
    for path in [*Path("linear").iterdir(), *Path().glob("[mcs]*.[nc][ps][zv]")]:
        yield f"file {path}"
        if path.suffix == ".csv":
            columns = path.read_text().splitlines()[0].split(",")
            yield from (f"file {path} column {n}: {name}" for n, name in enumerate(columns))
        elif path.suffix == ".npz":
            arrays = np.load(path)
            yield from (f"file {path} array {name}" for name in arrays)
            if "header" in arrays:
                yield from keys(f"file {path} header", json.loads(arrays["header"].item()))


def served(x):
    with serving("linear", "--capture", "capture") as server:
        reply = call(server.grpc, infer_request(x[:3]))
        for place, output in enumerate(reply.outputs):
            yield f"output {place} of {len(reply.outputs)}: {output.name} {output.datatype}"
        request = pb.ModelConfigRequest(name="linear")
        config = call(server.grpc, request, "ModelConfig", pb.ModelConfigResponse).config
        for name, value in config.parameters.items():
            yield from keys(f"parameter {name}", json.loads(value.string_value))
        with grpc.insecure_channel(server.grpc) as channel:
            database = ProtoReflectionDescriptorDatabase(channel)
            for name in database.get_services():
                for service in database.FindFileContainingSymbol(name).service:
                    yield from (f"rpc {service.name}/{method.name}" for method in service.method)
        eventually(lambda: "guard_audit" in fetch(f"http://{server.metrics}/metrics"))
        for family in text_string_to_metric_families(fetch(f"http://{server.metrics}/metrics")):
            for sample in family.samples:
                yield f"metric {family.type} {sample.name}{sorted(sample.labels)}"
        for path in ("/livez", "/readyz", "/healthz"):
            yield f"http {path} {server.http_status(path)}"
    shutil.rmtree("capture")


def rules():
    root = Path(guard.__file__).parents[1]
    for group in yaml.safe_load((root / "deploy/prometheus/rules.yml").read_text())["groups"]:
        yield from (f"rule {rule.get('alert') or rule['record']}" for rule in group["rules"])


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        print("\n".join(surface(Path(scratch))))
