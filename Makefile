VENV ?= .venv
BIN := $(VENV)/bin
# The tests need no other pytest plugins, and loading them would cost each process several seconds.
PYTEST := $(BIN)/pytest -q --disable-plugin-autoload -p xdist

.PHONY: run test test-slow test-heavy lint dev environment generate dist rpm deb lock realcard bench bench-archive bench-controller bench-fleet bench-repair soak

# ARGS are passed to the daemon, for example: make run ARGS=--web.listen-address=127.0.0.1:9723
run: $(VENV)/.installed
	@if [ -e /proc/driver/nvidia ] || $(BIN)/python -c 'import ctypes; ctypes.CDLL("libnvidia-ml.so.1")' 2>/dev/null; then \
		exec $(BIN)/gpu-health-exporter $(ARGS); \
	else \
		echo "No NVIDIA driver found: starting the demo, on eight simulated GPUs."; \
		exec $(BIN)/gpu-health-exporter --demo $(ARGS); \
	fi

test: dev
	$(PYTEST) -n 4 --dist worksteal -m 'not slow and not heavy' $(ARGS)

test-slow: dev
	$(PYTEST) -n 3 --dist worksteal -m slow $(ARGS)

test-heavy: dev
	$(PYTEST) -m heavy $(ARGS)

lint: dev
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy

generate: dev
	$(BIN)/python packaging/stamp.py
	$(BIN)/python -m tools.docs.generate
	$(BIN)/python -m tools.rules.reason_rules
	$(BIN)/python -m tools.dashboards.generate
	$(BIN)/python -m tools.docs.render_runbooks

dist:
	packaging/archive/build

rpm:
	packaging/rpm/build

deb:
	packaging/deb/build

lock:
	packaging/lock

realcard: dev
	$(BIN)/python -m tools.realcard.pack $(ARGS)

bench: dev
	$(BIN)/python -m tools.bench.cost $(ARGS)

bench-archive: dev
	$(BIN)/python -m tools.bench.archive $(ARGS)

bench-controller: dev
	$(BIN)/python -m tools.bench.controller $(ARGS)

bench-fleet: dev
	$(BIN)/python -m tools.bench.fleet $(ARGS)

bench-repair: dev
	$(BIN)/python -m tools.bench.repair $(ARGS)

soak: dev
	$(BIN)/python -m tools.bench.soak $(ARGS)

# The sources are compiled here. Otherwise, if Python may not write its cache, each child process of a test would
# compile them again.
dev: $(VENV)/.dev-installed
	@$(BIN)/python -m compileall -q exporter

# PYTHON=... chooses the interpreter for a new virtual environment. An existing environment is checked, because a failed
# attempt with an old system Python may have left it behind.
environment:
	@if [ ! -d $(BIN) ]; then \
		python=$$(packaging/find-python $(PYTHON)) && echo "Making $(VENV) with $$python" && "$$python" -m venv $(VENV); \
	elif [ ! -x $(BIN)/pip ] || ! $(BIN)/python -c 'import sys; sys.exit(sys.version_info < (3, 10))' 2>/dev/null; then \
		echo "$(VENV) has no Python 3.10 or later with pip. Remove it, then run make again." >&2; \
		exit 1; \
	fi

$(VENV)/.installed: pyproject.toml | environment
	$(BIN)/pip install -q -e .
	$(BIN)/python -m compileall -q exporter
	touch $@

$(VENV)/.dev-installed: pyproject.toml | environment
	$(BIN)/pip install -q -e '.[dev]'
	touch $@ $(VENV)/.installed
