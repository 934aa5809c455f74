"""A batch of LLM calls over two API keys and a backup provider, with a progress bar.

Each key learns its quota from the headers of its replies. A prompt that fails is listed at the end,
and costs no other answer. Here the providers are a stand-in on loopback. Needs: openai, tqdm.
"""

import asyncio
import contextlib
import json
import os
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import openai

import bide
import bide.http


async def run_batch(prompts, keys, backup):
    """`keys` and `backup` are (base URL, API key, model) triples."""
    # The policy makes the retries, so the SDK must not make its own.
    clients = {
        (url, key, model): openai.AsyncOpenAI(base_url=url, api_key=key, max_retries=0, timeout=60)
        for url, key, model in [*keys, backup]
    }

    @bide.policy(on=bide.http.transient, pool=bide.Pool(keys, [backup]), name="llm")
    async def ask(prompt):
        attempt = bide.current_attempt()
        reply = await clients[attempt.target].chat.completions.with_raw_response.create(
            model=attempt.target[2], messages=[{"role": "user", "content": prompt}]
        )
        attempt.observe(reply.headers)
        return reply.parse().choices[0].message.content

    answers, failures = {}, {}
    try:
        async with bide.map(ask, prompts, stop_on=openai.AuthenticationError, progress=True) as run:
            async for result in run:
                if result.error:
                    failures[result.item] = result.error
                else:
                    answers[result.item] = result.value  # a real job saves each answer here
    finally:
        print(f"{len(answers)} of {len(prompts)} prompts were answered")
        for prompt, error in failures.items():
            print(f"failed: {prompt!r}: {error}")
        for client in clients.values():
            await client.close()
    return answers


# The rest is the stand-in for the providers.


class StandIn(ThreadingHTTPServer):
    """Allows each key `QUOTA` requests a second. It refuses an empty prompt."""

    QUOTA = 20
    request_queue_size = 64

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.down = set()  # the keys that get a 503
        self.log = []  # of (key, prompt, status)
        self._full_at = {}
        self._lock = threading.Lock()

    def answer(self, key, prompt):
        with self._lock:
            now = time.monotonic()
            refill = max(0, self._full_at.get(key, now) - now)
            is_spent = refill + 1 / self.QUOTA > 1
            status = 503 if key in self.down else 429 if is_spent else 200 if prompt else 400
            refill += (status == 200) / self.QUOTA
            self._full_at[key] = now + refill
            self.log.append((key, prompt, status))
        return status, {
            "x-ratelimit-limit-requests": self.QUOTA,
            "x-ratelimit-remaining-requests": int((1 - refill) * self.QUOTA),
            "x-ratelimit-reset-requests": f"{refill * 1000:.0f}ms",
        }


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        question = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        prompt = question["messages"][0]["content"]
        status, headers = self.server.answer(self.headers["Authorization"].split()[1], prompt)
        self.send_response(status)
        for name, value in (headers | {"Content-Type": "application/json"}).items():
            self.send_header(name, value)
        self.end_headers()
        answer = {"choices": [{"message": {"content": prompt.upper()}}]}
        refusal = {"error": {"message": self.responses[status][0]}}
        self.wfile.write(json.dumps(answer if status == 200 else refusal).encode())

    def log_message(self, *args):
        pass


@contextlib.contextmanager
def stand_in():
    with StandIn() as server:
        threading.Thread(target=server.serve_forever, args=(0.05,)).start()
        try:
            yield server
        finally:
            server.shutdown()


if __name__ == "__main__":
    os.environ["no_proxy"] = "127.0.0.1"
    prompts = [f"summarise report {number}" for number in range(60)] + [""]
    with stand_in() as server:
        keys = [(server.url, "key-1", "large"), (server.url, "key-2", "large")]
        asyncio.run(run_batch(prompts, keys, backup=(server.url, "key-3", "other")))
