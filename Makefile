PYTHON ?= python3
BIN := .venv/bin

.PHONY: run test test-compiled lint docs wheel bench

run: .venv/installed
	$(BIN)/python -m experiments.iris

test: .venv/installed-dev
	OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses 2 --dist loadfile -m "not compiled"

test-compiled: .venv/installed-dev
	OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses 2 --dist worksteal -m compiled

lint: .venv/installed-dev
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: .venv/installed-dev
	$(BIN)/mkdocs build

wheel: .venv/installed
	.ci/wheel

bench: .venv/installed-dev
	$(BIN)/pytest bench/ --benchmark-only

.venv/installed: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --editable .
	touch $@

.venv/installed-dev: .venv/installed
	$(BIN)/pip install --quiet --editable '.[dev]'
	touch $@
