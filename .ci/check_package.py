"""Build the package, and use it from empty environments outside the checkout."""

import re
import subprocess
import sys
import tempfile
import tomllib
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
UV = Path(sys.argv[1]).resolve()
MODULE_OF_EXTRA = {
    "trio": "bide.testing, trio",
    "httpx": "bide.http.httpx",
    "httpx2": "bide.http.httpx2",
    "requests": "bide.http.requests",
    "aiohttp": "bide.http.aiohttp",
    "redis": "bide.redis, redis",
    "valkey": "bide.redis, valkey",
    "coredis": "bide.redis, coredis",
    "otel": "bide.otel",
    "prometheus": "bide.prometheus",
    "grpc": "bide.grpc",
    "progress": "bide, tqdm",
}


def run_with(requirement, code):
    with tempfile.TemporaryDirectory() as folder:
        for command in (
            [UV, "venv", "--quiet", "--python", sys.executable, "env"],
            [UV, "pip", "install", "--quiet", "--python", "env", requirement],
            ["env/bin/python", "-I", "-W", "error", "-c", code],
        ):
            subprocess.run(command, cwd=folder, check=True)
    print("works:", requirement, flush=True)


def main():
    subprocess.run([UV, "build", "--quiet", "--clear"], cwd=ROOT, check=True)
    [wheel], [sdist] = (ROOT / "dist").glob("*.whl"), (ROOT / "dist").glob("*.tar.gz")
    example = re.search(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)[1]
    for source in (wheel, sdist, f"bide @ git+{ROOT.as_uri()}"):
        run_with(source, example)
    typed = "import importlib.resources as r; assert (r.files('bide') / 'py.typed').is_file()"
    run_with(wheel, f"import bide.http.asgi, bide.testing; {typed}")
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    for extra in project["optional-dependencies"]:
        run_with(f"{wheel}[{extra}]", f"import {MODULE_OF_EXTRA[extra]}")


if __name__ == "__main__":
    main()
