"""Our .proto files against the descriptors of real clients."""

import sys

import pytest
from grpc_health.v1 import health_pb2
from grpc_reflection.v1alpha import reflection_pb2
from tritonclient.grpc import service_pb2

from guard.protocol.messages import HEALTH_SERVICE, INFERENCE_SERVICE, POOL, REFLECTION_SERVICE
from support.outside import ROOT
from support.running import succeed


def assert_same_on_the_wire(ours, theirs):
    assert ours.name == theirs.name
    for field in ours.fields:
        other = theirs.fields_by_name[field.name]
        for fact in ("number", "type", "is_repeated"):
            assert getattr(field, fact) == getattr(other, fact), field.full_name
        if field.message_type:
            assert_same_on_the_wire(field.message_type, other.message_type)
        for value in field.enum_type.values if field.enum_type else ():
            assert other.enum_type.values_by_name[value.name].number == value.number


@pytest.mark.parametrize(
    ("name", "module"),
    [
        (INFERENCE_SERVICE, service_pb2),
        (HEALTH_SERVICE, health_pb2),
        (REFLECTION_SERVICE, reflection_pb2),
    ],
)
def test_every_field_matches(name, module):
    ours = POOL.FindServiceByName(name)
    theirs = module.DESCRIPTOR.services_by_name[ours.name]
    assert ours.methods
    for method in ours.methods:
        other = theirs.methods_by_name[method.name]
        assert method.client_streaming == other.client_streaming
        assert method.server_streaming == other.server_streaming
        assert_same_on_the_wire(method.input_type, other.input_type)
        assert_same_on_the_wire(method.output_type, other.output_type)


def test_the_shipped_descriptors_are_current(tmp_path):
    succeed(sys.executable, ROOT / "proto/compile.py", tmp_path / "fresh")
    shipped = ROOT / "guard/protocol/descriptors.binpb"
    assert (tmp_path / "fresh").read_bytes() == shipped.read_bytes(), "run `make proto`"


@pytest.mark.parametrize("order", ["guard, tritonclient.grpc", "tritonclient.grpc, guard"])
def test_no_clash_with_tritonclient(order):
    assert succeed(sys.executable, "-c", f"import {order}; print('imported')") == "imported\n"
