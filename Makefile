PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
READY := $(VENV)/.ready

.PHONY: reports reference test test-slow test-all lint lab bench

reports: $(READY)
	$(BIN)/repro run all

reference: $(READY)
	runs=$$(mktemp -d) && $(BIN)/repro run $(or $(ONLY),all) --out $$runs \
		&& $(BIN)/python -m repro.report.reference $$runs/* && rm -r $$runs

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

test: lint
	$(BIN)/pytest

test-slow: $(READY)
	$(BIN)/pytest -m slow

test-all: test test-slow

lab: $(READY)
	$(BIN)/jupyter lab notebooks

bench: $(READY)
	$(BIN)/pip install -c constraints.txt -e ".[bench]"
	$(BIN)/python -m benchmarks $(if $(WRITE),--write) $(ONLY)

$(READY): pyproject.toml constraints.txt
	test -x $(BIN)/pip || $(PYTHON) -m venv $(VENV)
	$(BIN)/pip install -c constraints.txt -e ".[dev]"
	touch $@
