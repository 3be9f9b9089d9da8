"""Image files as requests, held to Pillow and a linear model in numpy."""

import base64
import io
import json
import re
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import grpc
import imagecodecs
import numpy as np
import pytest
import tritonclient.grpc as triton
import tritonclient.http as triton_http
from PIL import Image
from tritonclient.grpc import service_pb2 as pb

from calibration.inputs.problem import load_problem
from guard import Client, Guard, GuardError
from support.outside import program
from support.photos import encoded, instances, odd_files, png_that_claims
from support.rest import MockRestUpstream, outputs_of, send
from support.running import serving, succeed, triton_input
from support.wire import MockUpstream, call

INFER, PREDICT = "/v2/models/pictures/infer", "/v1/models/pictures:predict"
JPEG = {"Content-Type": "image/jpeg"}
FILES = list(odd_files().values())


@pytest.fixture(scope="module")
def served(pictures):
    with serving(pictures.bundle, "--http-port", 0) as server:
        yield server


def over_grpc(server, files):
    with triton.InferenceServerClient(server.grpc) as client:
        sent = triton_input("guard_image", np.array(files, object))
        return client.infer("pictures", [sent]).as_numpy("y")


def over_typed_grpc(server, files):
    tensor = {"name": "guard_image", "datatype": "BYTES", "shape": [len(files), 1]}
    tensor["contents"] = {"bytes_contents": files}
    reply = call(server.grpc, pb.ModelInferRequest(model_name="pictures", inputs=[tensor]))
    return triton.InferResult(reply).as_numpy("y")


def over_binary_rest(server, files):
    sent = triton_http.InferInput("guard_image", [len(files)], "BYTES")
    with triton_http.InferenceServerClient(server.http) as client:
        reply = client.infer("pictures", [sent.set_data_from_numpy(np.array(files, object))])
    return reply.as_numpy("y")


def over_json(server, files):
    data = [base64.urlsafe_b64encode(each).decode().rstrip("=") for each in files]
    tensor = {"name": "guard_image", "datatype": "BYTES", "shape": [len(files)], "data": data}
    return outputs_of(send(server.http, INFER, {"inputs": [tensor]})[1])["y"]


def as_bodies(server, files):
    kinds = [JPEG, {"Content-Type": "application/x-www-form-urlencoded"}]
    replies = [send(server.http, INFER, each, kinds[n % 2])[1] for n, each in enumerate(files)]
    return np.concatenate([outputs_of(reply)["y"] for reply in replies])


def over_v1(server, files):
    predictions = send(server.http, PREDICT, instances(files))[1]["predictions"]
    return np.vstack([each["y"] if isinstance(each, dict) else each for each in predictions])


def by_client(server, files):
    with Client(server.grpc, "pictures") as client:
        return client.predict(files).outputs["y"]


WAYS = [over_grpc, over_typed_grpc, over_binary_rest, over_json, as_bodies, over_v1, by_client]


@pytest.mark.parametrize("way", WAYS)
def test_every_transport_takes_files_of_every_mode(served, pictures, way):
    np.testing.assert_allclose(way(served, FILES), pictures.logits_of(FILES), atol=1e-4)


def test_calibration_guard_and_client_make_the_very_tensor_that_a_sidecar_sends(pictures, tmp_path):
    deep = np.random.default_rng(0).integers(1 << 16, size=(30, 20, 3), dtype=np.uint16)
    deep_files = {"deep.png": deep, "deep-grey.png": deep[..., 0].copy()}
    files = odd_files() | {name: imagecodecs.png_encode(each) for name, each in deep_files.items()}
    for name, content in files.items():
        (tmp_path / name).write_bytes(content)
    paths = sorted(tmp_path.iterdir())
    expected = load_problem(pictures.bundle, tmp_path).batch(slice(None))

    upstream = MockUpstream(pictures.logits)
    with (
        upstream.listening(),
        serving(pictures.bundle, "--upstream", upstream.address) as sidecar,
        Client(sidecar.grpc, "pictures") as client,
    ):
        client.predict(paths)
    (sent,) = pb.ModelInferRequest.FromString(upstream.calls[-1][0]).raw_input_contents
    assert sent == expected.tobytes() == Guard.load(pictures.bundle).prepare(paths).tobytes()


def test_prepare_takes_one_image_or_a_mixture_and_leaves_the_callers_alone(served, pictures):
    turned = Image.open(io.BytesIO(odd_files()["turned-6.jpeg"]))
    mixed = [turned, pictures.photos[0], str(pictures.photos[1]), FILES[0]]
    files = [odd_files()["turned-6.jpeg"], *(p.read_bytes() for p in pictures.photos[:2]), FILES[0]]
    with Client(served.grpc) as client:
        for model in (Guard.load(pictures.bundle), client):
            for data in (mixed, model.prepare(mixed)):
                found = model.predict(data).outputs["y"]
                np.testing.assert_allclose(found, pictures.logits_of(files), atol=1e-4)
            assert (model.prepare(pictures.photos[0]) == model.prepare(mixed)[1]).all()
            with pytest.raises(GuardError, match=r"missing\.jpg.*it is no file; check the path$"):
                model.predict(["missing.jpg"])
            with pytest.raises(GuardError, match="is a folder; give a list of its image files"):
                model.predict(str(pictures.photos[0].parent))
    assert (turned.size, turned.getexif()[0x0112]) == ((83, 50), 6)


@pytest.mark.parametrize("upstream_protocol", ["grpc", "typed", "v2", "v1"])
def test_a_sidecar_sends_the_tensor_on(pictures, upstream_protocol):
    is_rest = upstream_protocol in ("v1", "v2")
    upstream = (MockRestUpstream if is_rest else MockUpstream)(pictures.logits)
    if upstream_protocol == "typed":
        upstream.before_reply = lambda request, context: (
            request.raw_input_contents and context.abort(grpc.StatusCode.INVALID_ARGUMENT, "raw")
        )
    flags = ["--upstream-protocol", upstream_protocol] * is_rest
    with (
        upstream.listening(),
        serving(
            pictures.bundle, "--upstream", upstream.address, "--http-port", 0, *flags
        ) as sidecar,
    ):
        for way in (over_grpc, as_bodies, over_v1, by_client):
            np.testing.assert_allclose(way(sidecar, FILES), pictures.logits_of(FILES), atol=1e-4)
        assert sidecar.metric("guard_uncovered_predictions_total") == 0


def test_v1_takes_named_and_long_files(served, pictures):
    noise = np.random.default_rng(0).integers(256, size=(400, 400, 3), dtype=np.uint8)
    files = [FILES[0], encoded(Image.fromarray(noise), "PNG"), FILES[1]]
    rows = instances(files)["instances"]
    for body in (
        {"instances": rows},
        {"instances": [{"image_bytes": row} for row in rows]},
        {"inputs": rows},
        {"inputs": {"guard_image": rows}},
    ):
        reply = send(served.http, PREDICT, body)[1]
        found = reply.get("predictions") or reply["outputs"]
        np.testing.assert_allclose(found, pictures.logits_of(files), atol=1e-4)


def many_scans():
    content = odd_files()["progressive.jpg"]
    last = content.rindex(b"\xff\xda")
    return content[:-2] + content[last:-2] * 600 + content[-2:]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (FILES[0][:400], "cannot read the image in row 1"),
        (FILES[2][:-60], "cannot read the image in row 1"),
        (b"", "is none of JPEG, PNG, WEBP"),
        (b"<svg onload=alert(1)>", "is none of JPEG, PNG, WEBP"),
        (encoded(Image.new("RGB", (9, 9)), "TIFF"), "is none of JPEG, PNG, WEBP"),
        (png_that_claims(8193, 8192), "over 67,108,864 pixels"),
        (png_that_claims(1 << 20, 1 << 20), "over 67,108,864 pixels"),
        (many_scans(), "over 500 scans"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_image_is_refused_by_its_row_and_harms_no_other_request(
    served, pictures, content, message
):
    with ThreadPoolExecutor(4) as pool:
        others = [pool.submit(over_grpc, served, FILES) for _ in range(3)]
        status, reply = send(served.http, PREDICT, instances([FILES[0], content]))
    assert (status, message in reply["error"]) == (400, True), reply
    assert send(served.http, INFER, content, JPEG)[0] == 400
    for other in others:
        np.testing.assert_allclose(other.result(), pictures.logits_of(FILES), atol=1e-4)


@pytest.mark.parametrize(
    "tensor",
    [
        {"datatype": "FP32", "shape": [1], "data": [1.0]},
        {"datatype": "BYTES", "shape": [0], "data": []},
        {"datatype": "BYTES", "shape": [1, 2], "data": ["a", "b"]},
        {"datatype": "BYTES", "shape": [2], "data": ["a"]},
    ],
)
def test_an_input_of_another_form_is_refused(served, tensor):
    status, reply = send(served.http, INFER, {"inputs": [{"name": "guard_image", **tensor}]})
    assert (status, "guard_image" in reply["error"]) == (400, True)


@pytest.mark.parametrize("kind", ["PNG", "JPEG", "WEBP"])
def test_a_mistake_with_curl_is_told_the_command_that_works(served, pictures, tmp_path, kind):
    Image.open(pictures.photos[0]).save(file := tmp_path / f"x.{kind.lower()}")

    def curl(path, *arguments):
        url = f"http://{served.http}{path}"
        return json.loads(succeed(program("curl"), "-s", "--noproxy", "*", *arguments, url))

    for header in ([], ["-H", f"Content-Type: image/{kind.lower()}"]):
        for path, mistake, cause in [
            (INFER, ["-F", f"file=@{file}"], "multipart form"),
            (INFER, ["-d", f"@{file}"], "curl -d"),
            (INFER, ["--data-binary", file], "file's name"),
            (PREDICT, ["-F", f"file=@{file}"], "multipart form"),
            (PREDICT, ["--data-binary", f"@{file}"], '{"instances": [{"b64"'),
        ]:
            error = curl(path, *header, *mistake)["error"]
            assert cause in error
            assert f"curl --data-binary @FILE to {INFER}" in error
        found = outputs_of(curl(INFER, *header, "--data-binary", f"@{file}"))["y"]
        np.testing.assert_allclose(found, pictures.logits_of([file.read_bytes()]), atol=1e-4)
    assert send(served.http, INFER, base64.b64encode(file.read_bytes()), JPEG)[0] == 200


def test_a_model_of_other_rows_says_so(server, linear):
    with Client(server.grpc) as client:
        for model in (client, Guard.load(linear.bundle)):
            with pytest.raises(GuardError, match="rows that are no pixels"):
                model.predict(FILES[0])


def test_decoding_stays_under_the_memory_limit_and_off_the_loop(pictures):
    large, too_large = (encoded(Image.new("RGB", (n, n), "red"), "PNG") for n in (3000, 8000))
    with serving(pictures.bundle, "--http-port", 0, "--max-memory-mb", 400) as server:
        status, reply = send(server.http, INFER, too_large, JPEG)
        assert (status, "--max-memory-mb" in reply["error"]) == (413, True)
        with ThreadPoolExecutor(12) as pool:
            jobs = [pool.submit(send, server.http, INFER, large, JPEG) for _ in range(12)]
            while not any(job.done() for job in jobs):
                time.sleep(0.01)
            assert send(server.http, INFER, FILES[0], JPEG)[0] == 200
            assert not all(job.done() for job in jobs)  # It did not wait behind them.
        assert {job.result()[0] for job in jobs} == {200}
        status = Path(f"/proc/{server.process.pid}/status").read_text()
    assert int(re.search(r"VmHWM:\s*(\d+)", status)[1]) < 400 << 10
