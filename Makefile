# Each command sets up its own environment in $(VENV), with CUDA wheels only if there is a GPU.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
GPU := $(shell nvidia-smi -L 2>/dev/null | grep -m1 '^GPU')

.PHONY: demo test lint benchmark

demo: $(VENV)/.demo
	$(BIN)/python examples/demo.py

test: $(VENV)/.dev
	$(BIN)/python -m pytest -n auto --maxprocesses 12 --dist loadfile -m "not large"
	$(if $(GPU),$(BIN)/python -m pytest -m large)

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

benchmark: $(VENV)/.dev
	$(BIN)/python -m benchmarks $(ARGS)

$(VENV)/.demo: pyproject.toml | $(VENV)/.torch
	$(BIN)/pip install --quiet --editable ".[torch,flax$(if $(GPU),$(comma)cuda)]"
	touch $@

$(VENV)/.dev: pyproject.toml | $(VENV)/.torch
	$(BIN)/pip install --quiet --editable ".[dev$(if $(GPU),$(comma)cuda)]"
	touch $@

# PyPI's torch for Linux brings gigabytes of CUDA libraries. Without a GPU, take a CPU build from
# pip's own sources or else from PyTorch's index; if neither has one, the usual build follows.
CPU_TORCH := torch==2.13.0+cpu
QUICK_PIP := $(BIN)/pip install --quiet --retries 1
$(VENV)/.torch:
	$(PYTHON) -m venv $(VENV)
ifeq ($(GPU)$(shell uname -s),Linux)
	$(QUICK_PIP) $(CPU_TORCH) 2>/dev/null \
		|| $(QUICK_PIP) $(CPU_TORCH) --index-url https://download.pytorch.org/whl/cpu \
		|| echo "No CPU build of torch was found."
endif
	touch $@

comma := ,
