# Each target installs what it needs into .venv, at the versions in constraints.txt.
PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test types kernels compiles mutations docs benchmarks

demo: .venv/experiments.installed
	$(BIN)/geobis train mlp

test: .venv/dev.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(MAKE) --no-print-directory --jobs 2 kernels types
	OMP_NUM_THREADS=1 $(BIN)/pytest --quiet --numprocesses 2 --dist worksteal

types: .venv/dev.installed
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/mkdocs build --strict --quiet

# This compiles the usual kernels once, so that the tests' processes do not each compile them.
kernels: .venv/dev.installed
	OMP_NUM_THREADS=1 $(BIN)/python -c "from tests.support import compile_kernels; compile_kernels()"

compiles: .venv/dev.installed
	GEOBIS_EVERY_GPU=1 $(BIN)/pytest --quiet --numprocesses 2 tests/kernels/test_gpu_compiles.py

mutations: .venv/dev.installed
	$(BIN)/python -m tests.mutations

docs: .venv/dev.installed
	$(BIN)/mkdocs serve

benchmarks: .venv/dev.installed
	$(BIN)/python -m benchmarks $(ARGS)

$(BIN)/python:
	$(PYTHON) -m venv .venv

# Compiling every module of every package takes minutes, so each is compiled when first imported.
unexport PYTHONDONTWRITEBYTECODE
.venv/%.installed: pyproject.toml constraints.txt | $(BIN)/python
	$(BIN)/python -m pip install --quiet --no-compile --constraint constraints.txt --editable ".[$*]"
	touch $@
