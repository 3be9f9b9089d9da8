import queue

import numpy as np
import tritonclient.grpc as triton

from guard import Guard
from guard.server.grpc.streams import MAX_AHEAD
from support.graphs import random_rows
from support.running import triton_input
from support.wire import infer_request, stream


def test_tritonclient_streams_and_a_bad_request_does_not_end_it(server, linear):
    results, x = queue.Queue(), random_rows(30)
    with triton.InferenceServerClient(server.grpc) as client:
        client.start_stream(lambda result, error: results.put(error or result))
        for name in ("x", "wrong", "x"):
            client.async_stream_infer("linear", [triton_input(name, x)], request_id=name)
        first, error, last = (results.get(timeout=30) for _ in range(3))
    assert "INVALID_ARGUMENT: expected the one input 'x'" in error.message()
    for result in (first, last):
        expected = Guard.load(linear.bundle).predict(x).brittle
        np.testing.assert_array_equal(result.as_numpy("guard_brittle"), expected)
        assert result.get_response().parameters["triton_final_response"].bool_param


def test_replies_keep_their_order_ids_and_rows_far_ahead_of_the_reader(server, linear):
    batches = [random_rows(1 + n % 3, seed=n) for n in range(3 * MAX_AHEAD)]
    requests = [infer_request(x, id=str(n)) for n, x in enumerate(batches)]
    requests[5].model_name = "other"
    before = server.metric("guard_requests_total", model="linear", code="OK")
    replies = stream(server.grpc, [*requests, b"\xff"])

    assert [reply.infer_response.id for reply in replies[:-1]] == [r.id for r in requests]
    errors = {n: r.error_message.split(":")[0] for n, r in enumerate(replies) if r.error_message}
    assert errors == {5: "NOT_FOUND", len(requests): "INVALID_ARGUMENT"}
    for x, reply in list(zip(batches, replies, strict=False))[6:]:
        y = triton.InferResult(reply.infer_response).as_numpy("y")
        np.testing.assert_allclose(y, linear.logits(x), atol=1e-4)
    counted = server.metric("guard_requests_total", model="linear", code="OK") - before
    assert counted == len(requests) - 1


def test_an_empty_stream(server):
    assert stream(server.grpc, []) == []
