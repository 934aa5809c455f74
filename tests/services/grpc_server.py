"""A real gRPC server on loopback that follows a script. Its messages are plain bytes."""

import asyncio
import functools
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import grpc

UNARY, STREAM = "/test.Service/Unary", "/test.Service/Stream"
PATIENCE = 20


@dataclass
class Answer:
    """In order: the headers if there are any, the items, a stall, and the status."""

    code: grpc.StatusCode = grpc.StatusCode.OK
    details: str = "scripted"
    pushback: str | None = None
    headers: tuple | None = None
    items: tuple = ()
    stalls: bool = False  # until the client hangs up, or `Server.resume` is set


OK = Answer(items=(b"one", b"two"))  # a unary call gets them joined


class Server:
    """Gives the script's answers in turn, and repeats the last. An answer may be just a code."""

    def __init__(self, port=0):
        self.seen = []  # the time that each call had left when it arrived
        self.resume = threading.Event()
        self.hangups = 0
        self._script = [OK]
        self._lock = threading.Lock()
        self._threads = ThreadPoolExecutor(16)
        methods = {
            "Unary": grpc.unary_unary_rpc_method_handler(
                lambda *call: b" ".join(self._serve(*call))
            ),
            "Stream": grpc.unary_stream_rpc_method_handler(self._serve),
        }
        handler = grpc.method_handlers_generic_handler("test.Service", methods)
        self._server = grpc.server(self._threads, [handler])
        self.port = self._server.add_insecure_port(f"127.0.0.1:{port}")
        self.address = f"127.0.0.1:{self.port}"
        self._server.start()

    def script(self, *answers):
        self._script = [each if isinstance(each, Answer) else Answer(each) for each in answers]

    def __enter__(self):
        return self

    def __exit__(self, *error):
        self._server.stop(None).wait()
        self._threads.shutdown()

    def _serve(self, request, context):
        with self._lock:
            self.seen.append(context.time_remaining())
            answer = self._script.pop(0) if len(self._script) > 1 else self._script[0]
        if answer.headers is not None:
            context.send_initial_metadata(answer.headers)
        yield from answer.items
        while answer.stalls and not self.resume.wait(0.002):
            if not context.is_active():
                with self._lock:
                    self.hangups += 1
                break
        if answer.pushback is not None:
            context.set_trailing_metadata([("grpc-retry-pushback-ms", answer.pushback)])
        if answer.code is not grpc.StatusCode.OK:
            context.abort(answer.code, answer.details)


def on_asyncio(test):
    """Run an async test in `asyncio.run`.

    grpcio may hand a loop an event of one that is closed. asyncio logs that; anyio's runner fails.
    """
    return functools.wraps(test)(lambda **fixtures: asyncio.run(test(**fixtures)))
