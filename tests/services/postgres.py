"""A real PostgreSQL on a free loopback port, and a proxy that loses the reply to COMMIT."""

import contextlib
import os
import select
import shutil
import signal
import socket
import subprocess
import tempfile
import threading
from pathlib import Path

from ..redis.server import free_port, wait_until

# Debian keeps the server's programs off the PATH.
_FOUND = [shutil.which("initdb"), *sorted(Path("/usr/lib/postgresql").glob("*/bin/initdb"))[::-1]]
PROGRAMS = next((Path(initdb).resolve().parent for initdb in _FOUND if initdb), None)


def url_of(port, user="postgres"):
    return f"postgresql://{user}@127.0.0.1:{port}/postgres?sslmode=disable"


class Postgres:
    """One server, with nothing synced to disk, that can be stopped and started again."""

    def __init__(self, directory):
        self.port, self._process = free_port(), None
        self.url = url_of(self.port)
        self._data = Path(directory, "data")
        self._options = {"cwd": directory, "stdout": subprocess.DEVNULL}
        if os.geteuid() == 0:  # which PostgreSQL refuses to run as
            shutil.chown(directory, "nobody")
            self._options["user"] = "nobody"
        command = [PROGRAMS / "initdb", self._data, "-U", "postgres", "-A", "trust", "--no-sync"]
        subprocess.run([*command, "--no-locale", "-E", "UTF8"], check=True, **self._options)

    def start(self):
        if self._process is not None and self._process.poll() is None:
            return
        command = [PROGRAMS / "postgres", "-D", self._data, "-F", "-k", "", "-h", "127.0.0.1"]
        command += ["-p", str(self.port), "-c", "deadlock_timeout=10ms"]
        self._process = subprocess.Popen(command, stderr=subprocess.DEVNULL, **self._options)
        wait_until(self._is_ready)

    def stop(self):
        self._process.send_signal(signal.SIGINT)  # a fast shutdown, which ends every session
        self._process.wait()

    def _is_ready(self):
        if self._process.poll() is not None:
            raise RuntimeError(f"postgres exited with {self._process.returncode}")
        with contextlib.suppress(FileNotFoundError):
            return "\nready" in (self._data / "postmaster.pid").read_text()


@contextlib.contextmanager
def postgres_server():
    """Yield a running `Postgres`, with its `.url` and `.port`."""
    with tempfile.TemporaryDirectory() as directory:
        server = Postgres(directory)
        try:
            server.start()
            yield server
        finally:
            server.stop()


class Proxy:
    """Passes everything on, but for the server's first reply that contains `marker`.

    `then` is "cut" the connection, "stall" it until `resume`, or "refuse": cut later ones too.
    """

    def __init__(self, port, marker, *, then="cut"):
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.port = self._listener.getsockname()[1]
        self.url = url_of(self.port)
        self._has_struck = False
        self._upstream, self._marker, self._then = port, marker, then
        self._stopping = self._is_resumed = False
        self._held = None
        self._peers = {}
        self._thread = threading.Thread(target=self._run)
        self._thread.start()

    def __enter__(self):
        return self

    def __exit__(self, *error):
        self._stopping = True
        socket.create_connection(("127.0.0.1", self.port)).close()
        self._thread.join()
        for each in (self._listener, *self._peers):
            each.close()

    def resume(self):
        self._is_resumed = True
        if self._held is not None:
            with contextlib.suppress(OSError):
                self._held[0].sendall(self._held[1])

    def _run(self):
        while not self._stopping:
            ready = select.select([self._listener, *self._peers], [], [])[0][0]
            if ready is self._listener:
                client = self._listener.accept()[0]
                server = socket.create_connection(("127.0.0.1", self._upstream))
                self._peers |= {client: server, server: client}
                if self._has_struck and self._then == "refuse":
                    self._cut(client)
            elif not self._forward(ready):
                self._cut(ready)

    def _cut(self, end):
        other = self._peers.pop(end)
        del self._peers[other]
        end.close()
        other.close()

    def _forward(self, source):
        """Return whether to keep the connection."""
        with contextlib.suppress(OSError):
            data = source.recv(65536)
            is_reply = source.getpeername()[1] == self._upstream
            if is_reply and self._marker in data and not (self._has_struck or self._is_resumed):
                self._has_struck, self._held = True, (self._peers[source], data)
                return self._then == "stall"
            self._peers[source].sendall(data)
            return bool(data)
        return False
