"""KServe's own clients and schema. Run it with the Python of .peers/kserve.

It reads one JSON object of a function's keywords, and prints that function's result.
"""

import asyncio
import json
import re
import sys

import kserve
import kubernetes.client
import numpy as np


def unknown_fields(value, kind="V1beta1InferenceService", path=""):
    """The paths in a resource that KServe's OpenAPI models do not have, or have as another type."""
    if item := re.fullmatch(r"list\[(.+)\]", kind):
        return [p for n, v in enumerate(value) for p in unknown_fields(v, item[1], f"{path}.{n}")]
    model = getattr(kserve.models, kind, None) or getattr(kubernetes.client, kind, None)
    if model is None:
        expected = {"str": str, "int": int, "bool": bool}.get(kind, object)
        return [] if isinstance(value, expected) else [path]
    kinds = {key: model.openapi_types[name] for name, key in model.attribute_map.items()}
    return [
        found
        for key, each in value.items()
        for found in (
            unknown_fields(each, kinds[key], f"{path}.{key}") if key in kinds else [f"{path}.{key}"]
        )
    ]


def replies(name, http, grpc, rows):
    """What each of KServe's clients gets for these rows."""

    def request(binary):
        x = np.float32(rows)
        tensor = kserve.InferInput("x", list(x.shape), "FP32")
        tensor.set_data_from_numpy(x, binary_data=binary)
        return kserve.InferRequest(name, [tensor], request_id="1")

    def outputs(reply):
        return {output.name: output.as_numpy().tolist() for output in reply.outputs}

    async def ask():
        url = f"http://{http}"
        async with (
            kserve.InferenceRESTClient(kserve.RESTConfig(protocol="v1")) as v1,
            kserve.InferenceRESTClient(kserve.RESTConfig(protocol="v2")) as v2,
            kserve.InferenceGRPCClient(grpc) as rpc,
        ):
            return {
                "health": [
                    *(await v1.is_server_live(url), await v1.is_model_ready(url, name)),
                    *(await v2.is_server_live(url), await v2.is_model_ready(url, name)),
                    *(await rpc.is_server_live(), await rpc.is_model_ready(name)),
                    *(await v2.is_server_ready(url), await rpc.is_server_ready()),
                ],
                "v1": await v1.infer(url, {"instances": rows}, name),
                "v2": outputs(await v2.infer(url, request(False), name)),
                "v2 binary": outputs(await v2.infer(url, request(True), name)),
                "grpc": outputs(await rpc.infer(request(True))),
            }

    return asyncio.run(ask())


if __name__ == "__main__":
    print(json.dumps(globals()[sys.argv[1]](**json.load(sys.stdin))))
