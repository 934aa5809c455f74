"""A service's health endpoint, built from its guards' `statistics()`.

It serves /health on loopback, and asks it before and during an outage of a dependency.
"""

import contextlib
import dataclasses
import http.client
import http.server
import json
import threading

import bide

breaker = bide.CircuitBreaker("inventory", open_for=30)
limiter = bide.TokenBucket(200, burst=20, name="inventory")
bulkhead = bide.Bulkhead(8, name="inventory")
inventory = bide.retrying(
    on=ConnectionError, attempts=1, breaker=breaker, limiter=limiter, bulkhead=bulkhead
)


def health() -> dict[str, object]:
    circuit = breaker.statistics()
    return {
        "status": "ok" if circuit.state == "closed" else "degraded",
        "breaker": dataclasses.asdict(circuit),
        "limiter": dataclasses.asdict(limiter.statistics()),
        "bulkhead": dataclasses.asdict(bulkhead.statistics()),
    }


class Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self) -> None:
        if self.path != "/health":
            return self.send_error(404)
        # 200 even when degraded: every replica sees the same outage, and restarting them all, or
        # taking them out of the load balancer, would not end it.
        self.send_response(200)
        self.send_header("Content-Type", "application/json")
        self.end_headers()
        self.wfile.write(json.dumps(health(), indent=2).encode())


@inventory
def fetch_stock(sku: str) -> int:
    raise ConnectionError("the inventory service is down")


def show_health(port: int) -> None:
    with contextlib.closing(http.client.HTTPConnection("127.0.0.1", port)) as connection:
        connection.request("GET", "/health")
        print(connection.getresponse().read().decode())


def main() -> None:
    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        show_health(server.server_port)
        for _ in range(20):
            with contextlib.suppress(ConnectionError, bide.CircuitOpenError):
                fetch_stock("A-1")
        show_health(server.server_port)
        server.shutdown()


if __name__ == "__main__":
    main()
