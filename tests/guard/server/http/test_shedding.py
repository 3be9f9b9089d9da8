"""Shedding requests ahead of the HTTP parser, which must still get each other one whole."""

import http.client
import io
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from guard.server.http.shedding import Shedder

DEADLINE = b"X-Envoy-Expected-Rq-Timeout-Ms: 50\r\n"


def request(target, body=b"{}", fields=DEADLINE):
    return b"POST %b HTTP/1.1\r\nHost: a\r\n%bContent-Length: %d\r\n\r\n%b" % (
        *(target, fields, len(body), body),
    )


def after_one_reply():
    """A shedder that refuses /busy, and the list of what it writes."""
    written = []
    shedder = Shedder(lambda *asked: b"late" if asked == ("/busy", "50") else None, written.append)
    assert shedder.feed(request(b"/busy")) == request(b"/busy")
    shedder.count_reply()
    return shedder, written


def test_a_refusal_is_a_whole_reply_and_the_next_request_passes():
    shedder, written = after_one_reply()
    sent = request(b"/busy", bytes(100), DEADLINE + b"Connection: Keep-Alive\r\n")
    assert shedder.feed(sent[:-100]) == b""
    reply = http.client.HTTPResponse(SimpleNamespace(makefile=lambda _: io.BytesIO(*written)))
    reply.begin()
    assert (reply.status, reply.will_close, reply.read()) == (429, False, b"late")
    assert shedder.feed(sent[-100:] + request(b"/free")) == request(b"/free")


def test_no_refusal_overtakes_an_earlier_reply():
    shedder, written = after_one_reply()
    for sent in (request(b"/free"), request(b"/busy")):
        assert shedder.feed(sent) == sent
    assert written == []


@pytest.mark.parametrize(
    "field",
    [
        b"Transfer-Encoding: chunked",
        b"Content-Length: 2",
        b"Content-Length : 2",
        b"Expect: 100-continue",
        b"Connection: close",
        b"Upgrade: h2c",
        b"A: b\nContent-Length: 0",
        b"A: b\r\n folded",
    ],
)
def test_after_an_unusual_request_nothing_is_shed(field):
    shedder, written = after_one_reply()
    for sent in (request(b"/busy", fields=DEADLINE + field + b"\r\n"), request(b"/busy")):
        assert shedder.feed(sent) == sent
        shedder.count_reply()
    assert written == []


bodies = st.sampled_from([b"", b"{}", request(b"/busy")])


@given(st.lists(st.tuples(st.sampled_from([b"/busy", b"/free"]), bodies), max_size=6), st.data())
def test_however_the_bytes_arrive_each_request_is_refused_or_passed_whole(parts, data):
    shedder, written = after_one_reply()
    requests = [request(*each) for each in parts]
    stream, ends, likely = b"", [], [0]
    for sent, (_, body) in zip(requests, parts, strict=True):
        stream += sent
        ends.append(len(stream))
        likely += [len(stream) - len(body), len(stream) - 1]
    cuts = data.draw(st.sets(st.sampled_from(likely) | st.integers(0, len(stream)), max_size=4))
    joined = data.draw(st.sets(st.sampled_from([0, *ends[:-1]]), max_size=1))
    passed, at, refused = b"", 0, set()
    for cut in sorted(cuts | set(ends) - joined):
        count = len(written)
        passed += shedder.feed(stream[at:cut])
        if len(written) > count:
            refused.add(sum(end < cut for end in ends))
        for number, end in enumerate(ends):
            if at < end <= cut and number not in refused:
                shedder.count_reply()
        at = cut
    assert all(parts[number][0] == b"/busy" for number in refused)
    assert passed == b"".join(each for n, each in enumerate(requests) if n not in refused)
