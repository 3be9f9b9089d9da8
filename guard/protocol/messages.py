"""Message classes, built from the descriptor set that `proto/compile.py` writes.

They live in a private pool, because tritonclient, KServe and MLServer each register `inference.*`
in the global one. Generated code would also tie us to one major version of protobuf. That goes
for grpcio-health-checking and grpcio-reflection too: installing tritonclient after them downgrades
protobuf and breaks their import, so health and reflection are in our descriptor set as well.
"""

from importlib.resources import files
from typing import Any, TypeAlias

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

# The classes are made at run time, so a type checker cannot know their fields.
Message: TypeAlias = Any

INFERENCE_SERVICE = "inference.GRPCInferenceService"
HEALTH_SERVICE = "grpc.health.v1.Health"
REFLECTION_SERVICE = "grpc.reflection.v1.ServerReflection"

POOL = descriptor_pool.DescriptorPool()
for _file in descriptor_pb2.FileDescriptorSet.FromString(
    files("guard.protocol").joinpath("descriptors.binpb").read_bytes()
).file:
    POOL.Add(_file)


def method_types(service: str, method: str) -> tuple[Any, Any]:
    """The classes of an RPC's request and reply."""
    descriptor = POOL.FindServiceByName(service).methods_by_name[method]
    return (
        message_factory.GetMessageClass(descriptor.input_type),
        message_factory.GetMessageClass(descriptor.output_type),
    )


ModelInferRequest, ModelInferResponse = method_types(INFERENCE_SERVICE, "ModelInfer")
_, ModelStreamInferResponse = method_types(INFERENCE_SERVICE, "ModelStreamInfer")
MODEL_INFER = f"/{INFERENCE_SERVICE}/ModelInfer"
MODEL_STREAM_INFER = f"/{INFERENCE_SERVICE}/ModelStreamInfer"
