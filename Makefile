# Each target sets up what it needs in a local virtual environment.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
PYTEST_ARGS ?=
BENCH_ARGS ?=
# Names on PATH, or paths. uv downloads those that it cannot find.
PYTHONS ?= 3.11 3.12 3.13 3.14 3.14t

# The tests start many interpreters, and each would compile all that it imports.
unexport PYTHONDONTWRITEBYTECODE

UV := $(BIN)/uv
INSTALL := $(UV) pip install --quiet --python $(BIN)/python
BENCHMARKS := overhead scale metrics soak storms header_quotas pool patterns shedding services \
  databases http_overhead http_quota http_download redis_fleet redis_crowds
# The tests that need no compiled client.
CORE_TESTS := tests/core tests/overload tests/faults tests/cancellation tests/properties \
  tests/threads tests/patterns tests/pool
CORE_SOURCE := --omit='*/http/*,*/redis/*,*/grpc/*,*/sql.py,*/otel.py,*/prometheus.py,*/metrics.py,*/census.py'

.PHONY: demo test lint coverage test-all test-minimum bench docs package clean

demo: $(VENV)/.base
	$(BIN)/python examples/quickstart.py

test: $(VENV)/.dev
	$(BIN)/python -m pytest -n 2 --dist worksteal $(PYTEST_ARGS)

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy --strict src

coverage: $(VENV)/.dev
	$(BIN)/coverage erase
	$(BIN)/coverage run -m pytest -q -n 2 $(CORE_TESTS) tests/telemetry tests/testing tests/http \
	  tests/services/test_hints.py tests/services/test_sdks.py
	$(BIN)/coverage combine --quiet
	$(BIN)/coverage report --skip-covered --show-missing --precision=1 --fail-under=98 $(CORE_SOURCE)

# The whole suite on each Python, then the core with the oldest anyio that is allowed. Several
# clients have no free-threaded build, or turn the GIL back on, so there the core runs alone.
test-all: $(UV)
	set -e; for python in $(PYTHONS); do \
	  $(UV) venv --quiet --clear --python $$python .venv-all; \
	  .venv-all/bin/python -VV; \
	  if .venv-all/bin/python -VV | grep -q free-threading; \
	  then group=core tests="$(CORE_TESTS)"; else group=dev tests=tests; fi; \
	  $(UV) pip install --quiet --python .venv-all -e . --group $$group; \
	  .venv-all/bin/python -m pytest -q -n 2 --dist worksteal $$tests $(PYTEST_ARGS); \
	done
	$(UV) venv --quiet --clear --python $(BIN)/python .venv-all
	$(UV) pip install --quiet --python .venv-all -e . --group core \
	  "$$(sed -n 's/^dependencies = \["anyio>=\(.*\)"\]/anyio==\1/p' pyproject.toml)"
	.venv-all/bin/python -m pytest -q -n 2 $(CORE_TESTS) $(PYTEST_ARGS)

# The HTTP clients' tests, with the oldest versions that are allowed.
test-minimum: $(UV)
	$(UV) venv --quiet --clear --python $(BIN)/python .venv-all
	$(UV) pip install --quiet --python .venv-all --resolution lowest-direct \
	  -e '.[httpx,httpx2,requests,aiohttp]'
	$(UV) pip install --quiet --python .venv-all trio pytest pytest-xdist trustme h2 pysocks socksio
	.venv-all/bin/python -m pytest -q -n 2 tests/http --ignore-glob='*test_asgi*' \
	  --ignore=tests/http/test_real_parts.py $(PYTEST_ARGS)

bench: $(VENV)/.dev $(VENV)/.bench
	set -e; for name in $(BENCHMARKS); do $(BIN)/python -m benchmarks.$$name $(BENCH_ARGS); done
	$(BIN)/python -m benchmarks.scale --crowds $(BENCH_ARGS)

docs: $(VENV)/.docs
	$(BIN)/zensical build --clean --strict

package: $(UV)
	$(BIN)/python .ci/check_package.py $(UV)

clean:
	rm -rf .venv .venv-all dist site .coverage*

$(UV):
	test -x $(BIN)/python || $(PYTHON) -m venv $(VENV)
	$(BIN)/python -m ensurepip >/dev/null
	$(BIN)/python -m pip install --quiet --disable-pip-version-check uv

$(VENV)/.base: pyproject.toml | $(UV)
	$(INSTALL) -e '.[trio]'
	touch $@

$(VENV)/.dev $(VENV)/.bench $(VENV)/.docs: $(VENV)/.%: $(VENV)/.base
	$(INSTALL) --group $*
	touch $@
