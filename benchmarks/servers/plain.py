"""An unguarded grpc.aio server on uvloop, whose one inference thread batches what is queued.

It checks nothing and counts nothing. Usage: python -m servers.plain PORT
"""

import asyncio
import queue
import sys
import threading
from typing import Any

import numpy as np
import uvloop

from guard.protocol.messages import ModelInferRequest, ModelInferResponse
from servers.session import Session
from servers.unary import serve


async def main(port: str) -> None:
    session, loop = Session(), asyncio.get_running_loop()
    jobs: queue.SimpleQueue[tuple[Any, asyncio.Future[Any]]] = queue.SimpleQueue()

    def deliver(taken: list[Any], y: Any) -> None:
        start = 0
        for x, future in taken:
            if not future.cancelled():
                future.set_result(y[start : start + len(x)])
            start += len(x)

    def work() -> None:
        while True:
            taken = [jobs.get()]
            while not jobs.empty():
                taken.append(jobs.get())
            loop.call_soon_threadsafe(
                deliver, taken, session(np.concatenate([x for x, _ in taken]))
            )

    async def infer(payload: bytes, _: Any) -> bytes:
        request, future = ModelInferRequest.FromString(payload), loop.create_future()
        x = np.frombuffer(request.raw_input_contents[0], "f4").reshape(request.inputs[0].shape)
        jobs.put((x, future))
        y = await future
        reply = ModelInferResponse(model_name=request.model_name, id=request.id)
        reply.outputs.add(name=session.output, datatype="FP32", shape=y.shape)
        reply.raw_output_contents.append(y.tobytes())
        return bytes(reply.SerializeToString())

    threading.Thread(target=work, daemon=True).start()
    await serve(infer, port)


if __name__ == "__main__":
    uvloop.run(main(sys.argv[1]))
