"""nginx on loopback, and a proxy that cuts its connections."""

import contextlib
import shutil
import socket
import socketserver
import subprocess
import tempfile
import threading
from pathlib import Path

import bide

NGINX = shutil.which("nginx") or shutil.which("nginx", path="/usr/sbin")

CONFIG = """
daemon off; master_process off; pid nginx.pid;
events {{ worker_connections 1024; }}
http {{
    access_log access.log;
    client_body_temp_path .; proxy_temp_path .; fastcgi_temp_path .;
    uwsgi_temp_path .; scgi_temp_path .;
    {}
}}
"""


@contextlib.contextmanager
def run_nginx(http_block, **values):
    """Run nginx with this `http` block, whose `{port}` is filled in. Yield its port and root."""
    if NGINX is None:
        raise SystemExit("nginx is not installed")
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    with tempfile.TemporaryDirectory() as directory:
        root = Path(directory)
        (root / "nginx.conf").write_text(CONFIG.format(http_block.format(port=port, **values)))
        server = subprocess.Popen([NGINX, "-p", root, "-c", "nginx.conf", "-e", "stderr"])
        try:
            for attempt in bide.retrying(on=OSError, attempts=1000, backoff=bide.Constant(0.02)):
                with attempt:
                    socket.create_connection(("127.0.0.1", port)).close()
            yield port, root
        finally:
            server.terminate()
            server.wait()


class CuttingProxy(socketserver.ThreadingTCPServer):
    """Relays one GET on each connection, and hangs up after `every` bytes of the reply.

    The server must close its connection after a reply.
    """

    def __init__(self, port, every, on_cut=lambda: None):
        super().__init__(("127.0.0.1", 0), None)
        self.url = f"http://127.0.0.1:{self.server_address[1]}"
        self.relayed = 0  # bytes
        self._port, self._every, self._on_cut = port, every, on_cut

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.002,)).start()
        return self

    def __exit__(self, *error):
        self.shutdown()
        self.server_close()

    def finish_request(self, client, address):
        upstream = socket.create_connection(("127.0.0.1", self._port))
        with upstream, contextlib.suppress(ConnectionError):
            upstream.sendall(client.recv(2**16))
            left = self._every
            while left and (data := upstream.recv(min(left, 2**18))):
                self.relayed += len(data)
                left -= len(data)
                client.sendall(data)
            if not left:
                self._on_cut()
