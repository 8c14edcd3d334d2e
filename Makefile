PYTHON ?= python3
VENV ?= .venv
# Options for the command that a target runs.
ARGS ?=
BIN := $(VENV)/bin
TORCH_VENV := .venv-torch
DEVICE_TESTS := $(patsubst %,tests/test_%.py,device kernels hard_cases mixture fit_mixture gibbs regression gp kalman)

.PHONY: demo test lint docs notebooks bench gpu
.SECONDARY:

demo: $(VENV)/.with-examples
	$(BIN)/python -m gaussjax.examples.vae $(ARGS)

test: $(VENV)/.with-test
	$(BIN)/python -m pytest -n auto --maxprocesses 8 $(ARGS)

lint: $(VENV)/.with-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy gaussjax

docs: $(VENV)/.with-docs
	$(BIN)/mkdocs build --strict

notebooks: $(VENV)/.with-notebooks
	$(BIN)/python notebooks/run.py $(ARGS)

bench: $(VENV)/.with-bench $(TORCH_VENV)/.installed
	$(BIN)/python -m benchmarks --torch-python $(TORCH_VENV)/bin/python $(ARGS)

# It installs nothing, and takes the Python that has JAX for CUDA.
gpu: export XLA_PYTHON_CLIENT_PREALLOCATE := false
gpu:
	$(PYTHON) -c "import jax; print(jax.devices('gpu'))"
	$(PYTHON) -m pytest -q -n auto --maxprocesses 14 $(DEVICE_TESTS)
	$(PYTHON) -m benchmarks --gpu $$($(PYTHON) -c "import torch" 2>/dev/null && echo --torch-python $(PYTHON)) $(ARGS)

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.with-%: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable ".[$*]"
	touch $@

# PyTorch has its own environment and process, so that its threads do not meet JAX's.
$(TORCH_VENV)/.installed:
	$(PYTHON) -m venv $(TORCH_VENV)
	$(TORCH_VENV)/bin/python -m pip install --quiet torch numpy
	touch $@
