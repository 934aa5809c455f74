"""Every Python block in the README and the docs runs, and so does every example."""

import os
import re
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
BLOCK = re.compile(r"^ *```(?:python|py)\n(.*?)^ *```", re.DOTALL | re.MULTILINE)


def blocks_of(page):
    return [textwrap.dedent(block) for block in BLOCK.findall(page.read_text(encoding="utf-8"))]


PAGES = [page for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))] if blocks_of(page)]


def run_python(*arguments, cwd, **variables):
    command = [sys.executable, "-W", "error::RuntimeWarning", *arguments]
    environment = os.environ | variables
    done = subprocess.run(
        command, cwd=cwd, env=environment, capture_output=True, text=True, timeout=120
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_blocks_of_a_page_run_as_one_script(page, tmp_path):
    code = "\n\n".join(blocks_of(page))
    script = tmp_path / "page.py"
    script.write_text(code, encoding="utf-8")
    has_tests = re.search(r"^(async )?def test_", code, re.MULTILINE)
    arguments = ["-m", "pytest", "-q", script] if has_tests else [script]
    if "REDIS_URL" not in code:
        run_python(*arguments, cwd=tmp_path)
        return
    from .redis.server import redis_server

    with redis_server() as server:
        run_python(*arguments, cwd=tmp_path, REDIS_URL=server.url)


@pytest.mark.parametrize("example", sorted(ROOT.glob("examples/*.py")), ids=lambda path: path.name)
def test_an_example_runs(example, tmp_path):
    output = run_python(example, cwd=tmp_path)
    assert output
    if example.stem == "quickstart":
        assert output.count("five -> FIVE") == 2
