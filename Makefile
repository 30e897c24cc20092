PYTHON ?= python3
BIN := .venv/bin
# Tests run with only loopback where the machine allows it, so nothing can reach out unnoticed.
PYTEST := tests/support/isolated.sh $(BIN)/pytest --dist loadgroup --no-loadscope-reorder
ENGINE_TESTS := tests/matrix/test_matrix.py $(addprefix tests/workers/,scheduler kv_cache engine runner model distributed spec)
# Tests start hundreds of processes, and without bytecode each would compile the package again.
unexport PYTHONDONTWRITEBYTECODE
# Tests run our calls through this wheel's Python code. It is never installed.
FLASHINFER := 0.7.6.post1
FLASHINFER_WHEEL := .venv/sources/flashinfer_python-$(FLASHINFER)-py3-none-any.whl
# Tests also compile with this older Triton, which has the faults that our kernels avoid.
OLD_TRITON := 3.7.1
OLD_TRITON_FOLDER := .venv/sources/triton-$(OLD_TRITON)
# A machine with a GPU gets the supported stack, and any other the torch that CI tests on.
STACK ?= $(shell nvidia-smi --list-gpus >/dev/null 2>&1 && echo gpu || echo cpu)
# The real coding agents, which only `test-agents` installs.
AGENTS := build/agents

.PHONY: demo test test-agents test-engine test-quick lint docs setup

demo: .venv/.installed
	$(BIN)/kimi-launch demo $(ARGS)

# Deployments often wait, and a third worker keeps two cores busy meanwhile.
test: setup
	$(PYTEST) --numprocesses 3 $(ARGS)

test-agents: .venv/.installed $(AGENTS)/.installed
	tests/support/isolated.sh $(BIN)/python -m tests.agents $(AGENTS)/node_modules/.bin $(ARGS)

test-engine: setup
	$(PYTEST) --numprocesses 2 -m "not ray and not triton" $(ENGINE_TESTS) $(ARGS)

test-quick: setup
	$(PYTEST) --numprocesses 2 -m "not slow" $(ARGS)

lint: setup
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/mypy --explicit-package-bases training
	$(BIN)/lint-imports

docs: .venv/.installed
	$(BIN)/python -m kimi_launch.orchestrator.recipe.reference

setup: .venv/.installed $(FLASHINFER_WHEEL) $(OLD_TRITON_FOLDER)

.venv/.installed: pyproject.toml
	$(PYTHON) -m venv .venv
ifeq ($(STACK),gpu)
	$(BIN)/pip install --editable '.[dev,gpu]'
else
	$(BIN)/pip install torch==2.13.0
	$(BIN)/pip install --editable '.[dev]'
endif
	touch $@

$(AGENTS)/.installed: tests/agents/package.json
	mkdir -p $(@D)
	cp $< $(@D)
	npm install --prefix $(@D) --no-audit --no-fund --no-package-lock
	touch $@

$(FLASHINFER_WHEEL): | .venv/.installed
	rm -f $(@D)/flashinfer_python-*.whl
	$(BIN)/pip download --no-deps --only-binary :all: --dest $(@D) flashinfer-python==$(FLASHINFER)

$(OLD_TRITON_FOLDER): | .venv/.installed
	rm -rf $(@D)/triton-*
	$(BIN)/pip install --no-deps --only-binary :all: --target $@ triton==$(OLD_TRITON)
