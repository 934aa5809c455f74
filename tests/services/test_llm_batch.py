"""The example of a batch, against its stand-in on loopback."""

import asyncio
import runpy
from pathlib import Path

import pytest


@pytest.mark.parametrize("down", [(), ("key-1", "key-2")], ids=len)
def test_each_prompt_is_paid_for_once_and_the_bad_one_is_listed(down, capsys, monkeypatch):
    pytest.importorskip("openai")
    pytest.importorskip("tqdm")
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    example = runpy.run_path(str(Path(__file__).parents[2] / "examples" / "llm_batch.py"))
    prompts = [f"prompt {number}" for number in range(18)]
    with example["stand_in"]() as server:
        server.down.update(down)
        *keys, backup = [(server.url, f"key-{number}", "model") for number in (1, 2, 3)]
        answers = asyncio.run(example["run_batch"](["", *prompts], keys, backup))
    assert answers == {prompt: prompt.upper() for prompt in prompts}
    served = [(prompt, key) for key, prompt, status in server.log if status == 200]
    assert sorted(prompt for prompt, _ in served) == sorted(prompts)
    # How the two keys share the work depends on real latencies.
    assert down or {key for _, key in served} <= {"key-1", "key-2"}
    printed = capsys.readouterr()
    assert ("failed: '': Error code: 400" in printed.out, printed.err) == (True, "")
