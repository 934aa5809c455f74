"""A batch of LLM calls under a request limit and a token limit, with a progress bar.

Each call reserves its worst case of tokens, and gives back what it did not use. The API is a mock
on loopback that is sometimes throttled or overloaded. Needs: openai, tqdm.
"""

import asyncio
import contextlib
import itertools
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import openai
from tqdm import tqdm

import bide
import bide.http

MAX_OUTPUT = 500

requests_per_minute = bide.TokenBucket(3_000, per=60, on=bide.http.throttled, name="requests")
tokens_per_minute = bide.TokenBucket(600_000, per=60, name="tokens")
policy = bide.retrying(
    on=bide.http.transient,
    attempts=8,
    attempt_timeout=60,
    bulkhead=bide.Bulkhead(8),
    # A batch should sit out an outage rather than fail its remaining jobs.
    breaker=bide.CircuitBreaker("llm", max_wait=None),
)


async def complete(llm: openai.AsyncOpenAI, prompt: str) -> str | None:
    charge = tokens_per_minute.take(len(prompt) // 4 + MAX_OUTPUT)
    completion = await policy.replace(limiter=[requests_per_minute, charge]).call(
        llm.chat.completions.create,
        model="mock",
        messages=[{"role": "user", "content": prompt}],
        max_completion_tokens=MAX_OUTPUT,
    )
    charge.settle(completion.usage.total_tokens)
    return completion.choices[0].message.content


async def run_batch(base_url: str, prompts: list[str]) -> list[str | None]:
    # The policy makes the retries, so the SDK must not make its own.
    async with openai.AsyncOpenAI(
        base_url=base_url,
        api_key="mock",
        max_retries=0,
        http_client=openai.DefaultAsyncHttpxClient(trust_env=False),  # no proxy for the mock
    ) as llm:
        with tqdm(total=len(prompts), unit="prompt") as progress:
            async with asyncio.TaskGroup() as group:
                tasks = [group.create_task(complete(llm, prompt)) for prompt in prompts]
                for task in tasks:
                    task.add_done_callback(lambda _: progress.update())
    return [task.result() for task in tasks]


# The rest is the demonstration.


class MockApi(BaseHTTPRequestHandler):
    statuses = itertools.cycle([200] * 9 + [429] + [200] * 9 + [529])

    def do_POST(self) -> None:
        question = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        answer = {
            "choices": [{"message": {"content": question["messages"][0]["content"].upper()}}],
            "usage": {"total_tokens": 60},
        }
        status = next(self.statuses)
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        if status == 429:
            self.send_header("retry-after-ms", "100")
        self.end_headers()
        self.wfile.write(json.dumps(answer if status == 200 else {"error": "busy"}).encode())

    def log_message(self, *args: object) -> None:
        pass


@contextlib.contextmanager
def mock_api():
    with ThreadingHTTPServer(("127.0.0.1", 0), MockApi) as server:
        threading.Thread(target=server.serve_forever, args=(0.05,)).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


if __name__ == "__main__":
    with mock_api() as url:
        answers = asyncio.run(run_batch(url, [f"summarise report {n}" for n in range(40)]))
    print(f"{len(answers)} answers; the last is {answers[-1]!r}")
