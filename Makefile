PYTHON ?= python3
BIN := .venv/bin
# Tests run with only loopback where the machine allows it, so nothing can reach out unnoticed.
PYTEST := tests/support/isolated.sh $(BIN)/pytest --numprocesses 2 --dist loadgroup

.PHONY: demo test test-quick lint setup

demo: setup
	$(BIN)/kimi-launch demo $(ARGS)

test: setup
	$(PYTEST) $(ARGS)

test-quick: setup
	$(PYTEST) -m "not slow" $(ARGS)

lint: setup
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/mypy --explicit-package-bases training
	$(BIN)/lint-imports

setup: .venv/.installed

.venv/.installed: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install torch==2.13.0
	$(BIN)/pip install --editable '.[dev]'
	touch $@
