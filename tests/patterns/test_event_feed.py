"""The manual's feed of server-sent events, against a server that fails in every way."""

import asyncio
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from ..test_docs import ROOT, blocks_of


def test_the_manuals_feed_gives_each_event_once():
    httpx = pytest.importorskip("httpx")
    script, asked, seen = iter(["503", "cut", "503", "close", "cut", "close", "204"]), [], []

    class Feed(BaseHTTPRequestHandler):
        def do_GET(self):
            asked.append(self.headers["Last-Event-ID"])
            first, step = int(asked[-1] or 0) + 1, next(script)
            self.send_response(int(step) if step.isdigit() else 200)
            if step == "cut":
                self.send_header("Content-Length", "9999")
            self.end_headers()
            if not step.isdigit():
                events = "".join(
                    f"id: {n}\ndata: a\ndata: {n}\n\n" for n in range(first, first + 3)
                )
                self.wfile.write(f": heartbeat\n\n{events}".encode()[:-1])  # the last is incomplete

        def log_message(self, *args):
            pass

    async def handle(data):
        seen.append(data)

    async def main(url):
        async with httpx.AsyncClient(trust_env=False) as client:
            await page["follow"](client, url, handle)

    page = {}
    exec(blocks_of(ROOT / "docs" / "connections.md")[0], page)
    page["reconnect"] = page["reconnect"].replace(backoff=0)
    with ThreadingHTTPServer(("127.0.0.1", 0), Feed) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        try:
            asyncio.run(main(f"http://127.0.0.1:{server.server_port}"))
        finally:
            server.shutdown()
    assert seen == [f"a\n{number}" for number in range(1, 9)]
    assert asked == [None, None, "2", "2", "4", "6", "8"]
