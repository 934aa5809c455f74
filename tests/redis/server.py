"""Real Redis servers on free loopback ports."""

import contextlib
import shutil
import signal
import socket
import subprocess
import tempfile
import time

import redis

INSTALLED = shutil.which("redis-server") is not None


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def wait_until(condition, timeout=20):
    deadline = time.monotonic() + timeout
    while not condition():
        if time.monotonic() > deadline:
            raise TimeoutError(f"{condition} was not met in {timeout} s")
        time.sleep(0.005)


class Server:
    """One redis-server, which keeps nothing on disk and can be killed, frozen and restarted."""

    def __init__(self, directory, options):
        self.port = free_port()
        self.url = f"redis://127.0.0.1:{self.port}"
        self._command = ["redis-server", "--bind", "127.0.0.1", "--port", str(self.port)]
        self._command += ["--save", "", "--dir", directory, *options]

    def start(self):
        self._process = subprocess.Popen(self._command, stdout=subprocess.DEVNULL)
        wait_until(self._is_listening)

    def kill(self):
        self._process.kill()
        self._process.wait()

    def freeze(self):
        self._process.send_signal(signal.SIGSTOP)

    def thaw(self):
        self._process.send_signal(signal.SIGCONT)

    def _is_listening(self):
        if self._process.poll() is not None:
            raise RuntimeError(f"{self._command} exited with {self._process.returncode}")
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", self.port)) == 0


@contextlib.contextmanager
def redis_server(*options):
    """Yield a running `Server`, with its `.url` and `.port`. `options` go to redis-server."""
    with tempfile.TemporaryDirectory() as directory:
        server = Server(directory, options)
        try:
            server.start()
            yield server
        finally:
            server.kill()


@contextlib.contextmanager
def redis_cluster(size=3):
    """Yield the running `Server`s of a Cluster, which hold equal parts of the slots in order."""
    with contextlib.ExitStack() as stack:
        servers, nodes, share = [], [], -(-16384 // size)
        for index in range(size):
            bus = free_port()
            options = ("--cluster-enabled", "yes", "--cluster-port", str(bus))
            options += ("--cluster-announce-ip", "127.0.0.1")
            servers.append(server := stack.enter_context(redis_server(*options)))
            nodes.append(node := stack.enter_context(redis.Redis.from_url(server.url)))
            last = min(16384, (index + 1) * share) - 1
            node.execute_command("CLUSTER", "ADDSLOTSRANGE", index * share, last)
            for earlier in nodes[:-1]:
                earlier.execute_command("CLUSTER", "MEET", "127.0.0.1", server.port, bus)
        wait_until(lambda: all(node.cluster("info")["cluster_state"] == "ok" for node in nodes))
        for node in nodes:
            node.connection_pool.disconnect()
        yield servers
