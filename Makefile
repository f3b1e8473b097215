PYTHON ?= python3
# Used only where the environment has no torch yet. To choose another build, install it into .venv first.
TORCH ?= torch==2.13.0
BIN := .venv/bin
READY := .venv/.nbkit-ready
export PATH := $(CURDIR)/$(BIN):$(PATH)

.PHONY: setup lab demo lint test quick test-gpu test-cluster test-long test-room workshop notebooks bench

setup: $(READY)

$(READY): pyproject.toml constraints.txt
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(BIN)/python -c "import torch" 2>/dev/null || $(BIN)/python -m pip install -q "$(TORCH)"
	DS_ACCELERATOR=cpu $(BIN)/python -m pip install -q -c constraints.txt -e ".[dev]"
	touch $@

lab: $(READY)
	$(BIN)/jupyter lab --allow-root notebooks/00_tour.ipynb

demo: $(READY)
	$(BIN)/python scripts/notebooks.py demo

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

test: lint
	$(BIN)/pytest -n 2 --dist worksteal -m "not long"

quick: lint
	$(BIN)/pytest -n 2 --dist worksteal -m "not slow and not long and not notebook"

# These two make no .venv. They use the PYTHON that you give, else .venv's if there is one, else python3.
GPU_PYTHON := $(if $(filter file,$(origin PYTHON)),$(or $(wildcard $(BIN)/python),$(PYTHON)),$(PYTHON))
DEVICE := cuda
.PHONY: gpu-wheels

gpu-wheels:
	$(GPU_PYTHON) scripts/gpu_wheels.py

test-gpu:
	$(GPU_PYTHON) scripts/gpu_check.py --device=$(DEVICE)

test-long: $(READY)
	$(BIN)/pytest -n 2 --dist worksteal -m long

test-room: $(READY)
	$(BIN)/pytest tests/room

workshop: $(READY)
	$(BIN)/python scripts/prepare.py

test-cluster: $(READY)
	tests/cluster/lab $(BIN)/pytest tests/cluster

notebooks: $(READY)
	$(BIN)/python scripts/notebooks.py refresh

bench: $(READY)
	$(BIN)/python tests/bench/bench.py
