PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
READY := $(VENV)/.ready

.PHONY: reports reference reference-sweeps sweep-monai sweep-batchgenerators
.PHONY: test test-slow test-all lint lab bench
# Measurements must not run side by side.
.NOTPARALLEL:

reports: $(READY)
	$(BIN)/repro run all

# Runs go to a new temporary folder, and from there to results/reference.
NEW = runs=$$(mktemp -d) &&
KEEP = --out $$runs && $(BIN)/python -m repro.report.reference $$runs/* && rm -r $$runs

reference: $(READY)
	$(NEW) $(BIN)/repro run $(or $(ONLY),all) $(KEEP)

reference-sweeps: sweep-monai sweep-batchgenerators

sweep-monai: $(READY)
	$(NEW) $(BIN)/repro sweep gridpatch_slides --versions monai=1.1.0,current $(KEEP)

sweep-batchgenerators: $(READY)
	$(NEW) $(BIN)/repro sweep batch_transfer --versions batchgenerators=0.19.7,0.20.1 --lead batchgenerators $(KEEP)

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
