# Each target but gpu-check installs what it needs into $(VENV) on its first run.
PYTHON ?= python3
VENV ?= .venv
ARGS ?=

BIN := $(VENV)/bin

.PHONY: help demo test test-thorough lint docs bench gpu-check
# Two pips in one environment would overwrite each other's files.
.NOTPARALLEL:
# The tests start hundreds of processes, and with this set each would compile the project again.
unexport PYTHONDONTWRITEBYTECODE

help:
	@echo "make demo           train a CartPole agent through a server"
	@echo "make test           run the tests"
	@echo "make test-thorough  run them with every variant and many more random cases"
	@echo "make lint           run ruff, mypy and import-linter"
	@echo "make docs           build the manual into build/site"
	@echo "make bench          run the benchmarks"
	@echo "make gpu-check      test and measure the stream and the agent on a GPU"
	@echo 'ARGS="..." goes to the demo, pytest or the benchmarks; PYTHON=... picks the interpreter.'

demo: $(VENV)/.has-train
	$(BIN)/replaysvc demo --seconds 100 $(ARGS)

# Many tests wait for a server, so three workers are quicker than two even on two cores.
test: $(VENV)/.has-test
	$(BIN)/python -m pytest --numprocesses 3 --dist worksteal $(ARGS)

test-thorough:
	$(MAKE) test ARGS="--hypothesis-profile=thorough $(ARGS)"

docs: $(VENV)/.has-docs
	NO_MKDOCS_2_WARNING=1 $(BIN)/mkdocs build --strict

lint: $(VENV)/.has-test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: $(VENV)/.has-bench
	$(BIN)/python -m benchmarks $(ARGS)

# This one installs nothing, so that it works on a machine with no network.
gpu-check:
	$(or $(wildcard $(BIN)/python),$(PYTHON)) -m benchmarks.gpu_check $(ARGS)

# A stamp for each extra, written only once its install has succeeded.
$(VENV)/.has-%: pyproject.toml constraints.txt clients/replaysvc_core/kernel/kernel.c | $(BIN)/pip
	$(BIN)/python -m pip install --constraint constraints.txt --editable ".[train,$*]"
	@touch $@

# pip, not python: a venv that fails for want of ensurepip leaves its python behind.
$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11))' 2>/dev/null || { \
		echo "replaysvc needs Python 3.11 or newer, but $(PYTHON) is" \
			"$$($(PYTHON) --version 2>/dev/null || echo missing)." \
			"Name another, as in: make $(MAKECMDGOALS) PYTHON=python3.12" >&2; \
		exit 1; }
	$(PYTHON) -m venv $(VENV)
