"""A real HTTP server on loopback that follows a script, and can misbehave."""

import contextlib
import os
import socket
import struct
import threading
import time
from dataclasses import dataclass, field
from http.client import parse_headers

PATIENCE = 20


@dataclass
class Reply:
    """`then` is what follows the first half of the body, or its first `sent` bytes.

    It is "finish", "cut", "stall", "trickle" (a byte at a time, for ever) or "damage" (to TLS).
    """

    status: int = 200
    headers: dict = field(default_factory=dict)
    body: bytes = b"hello!"
    then: str = "finish"
    chunked: bool = False
    sent: int | None = None


RESET, STALL = "reset", "stall"


@dataclass
class Seen:
    method: str
    path: str
    headers: object
    body: bytes


class Server:
    """Gives the script's steps in turn, and repeats the last.

    A step may be just a status, or a function of the request that returns a step. `greetings` are
    functions that each take over one new connection, before TLS.
    """

    def __init__(self, tls=None, host="127.0.0.1"):
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.port = self._listener.getsockname()[1]
        self.url = f"{'https' if tls else 'http'}://{host}:{self.port}"
        self.greetings = []
        self.cut_uploads = 0  # requests to reset, unseen, after the start of their bodies
        self.seen = []
        self.connections = []
        self.hangups = 0  # stalled requests that the client walked away from
        self._tls = tls
        self._script = [200]
        self._lock = threading.Lock()
        self._stopping = False
        self._threads = []
        self._acceptor = threading.Thread(target=self._accept)
        self._acceptor.start()

    def script(self, *steps):
        self._script = list(steps)
        return self.url

    def __enter__(self):
        return self

    def __exit__(self, *error):
        self._stopping = True
        socket.create_connection(("127.0.0.1", self.port)).close()
        self._acceptor.join()
        self._listener.close()
        for connection in self.connections:
            with contextlib.suppress(OSError):
                connection.shutdown(socket.SHUT_RDWR)
        for thread in self._threads:
            thread.join()

    def _accept(self):
        while True:
            connection, _ = self._listener.accept()
            if self._stopping:
                return connection.close()
            connection.settimeout(PATIENCE)
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            if self.greetings:
                with connection, contextlib.suppress(OSError):
                    self.greetings.pop(0)(connection)
                continue
            if self._tls:
                connection = self._tls.wrap_socket(
                    connection, server_side=True, do_handshake_on_connect=False
                )
            self.connections.append(connection)
            self._threads.append(threading.Thread(target=self._serve, args=(connection,)))
            self._threads[-1].start()

    def _serve(self, connection):
        with contextlib.suppress(OSError), connection, connection.makefile("rb") as reader:
            while line := reader.readline():
                method, path, _ = line.decode().split()
                headers = parse_headers(reader)
                if self.cut_uploads:
                    self.cut_uploads -= 1
                    reader.read(8)
                    self._answer(connection, RESET)
                    return
                body = b"" if path == "/unread" else _read_body(reader, headers)
                seen = Seen(method, path, headers, body)
                with self._lock:
                    self.seen.append(seen)
                    step = self._script.pop(0) if len(self._script) > 1 else self._script[0]
                step = step(seen) if callable(step) else step
                if not self._answer(connection, Reply(step) if isinstance(step, int) else step):
                    return

    def _answer(self, connection, step):
        """Return whether to keep the connection."""
        if step == RESET:
            connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
            return False
        if step != STALL:
            sent = len(step.body) // 2 if step.sent is None else step.sent
            body = step.body if step.then == "finish" else step.body[:sent]
            framing = {"Content-Length": len(step.body)}
            if step.chunked:
                framing = {"Transfer-Encoding": "chunked"}
                body = b"%x\r\n%s\r\n" % (len(body), body) + b"0\r\n\r\n" * (step.then == "finish")
            head = "".join(
                f"{name}: {line}\r\n"
                for name, value in (framing | step.headers).items()
                for line in (value if isinstance(value, list) else [value])
            )
            connection.sendall(f"HTTP/1.1 {step.status} Scripted\r\n{head}\r\n".encode() + body)
            while step.then == "trickle":  # until the client hangs up
                time.sleep(0.005)
                connection.sendall(b"1\r\n.\r\n" if step.chunked else b".")
            if step.then == "damage":
                os.write(connection.fileno(), b"\x17\x03\x03\x00\x20" + bytes(32))
            elif step.then != "stall":
                return step.then == "finish"
        with contextlib.suppress(ConnectionError):
            connection.recv(1)
        with self._lock:
            self.hangups += 1
        return False


def _read_body(reader, headers):
    if headers["Transfer-Encoding"] != "chunked":
        return reader.read(int(headers["Content-Length"] or 0))
    body = b""
    while size := int(reader.readline() or "0", 16):
        body += reader.read(size + 2)[:-2]
    reader.readline()
    return body
