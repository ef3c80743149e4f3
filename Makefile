PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test lint gpu wheel-check

demo: .venv/.installed
	$(BIN)/dar demo

test: .venv/.installed-dev
	$(BIN)/pytest -q -n auto --maxprocesses 4 --dist worksteal

lint: .venv/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

# Every GPU test, then the headline benchmarks.
gpu: .venv/.installed-dev
	$(BIN)/python -c "import sys, torch; sys.exit(0 if torch.cuda.is_available() else 'PyTorch sees no CUDA device.')"
	$(BIN)/pytest -q -m gpu
	$(BIN)/python -m benchmarks.kernel
	$(BIN)/python -m benchmarks.model step --compile --rounds 5

wheel-check: .venv/.installed-dev
	bash .ci/check-wheel

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/.installed: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install -e .
	touch $@

.venv/.installed-dev: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install -e ".[dev]"
	touch $@ .venv/.installed
