PYTHON ?= python3
VENV ?= .venv
BIN = $(VENV)/bin
RUN := runs/demo-$(shell date +%Y%m%d-%H%M%S)

.PHONY: demo install test test-slow test-parity test-notebooks test-gpu test-memcheck lint benchmarks

demo: install
	$(BIN)/nnjax train demo --out $(RUN)
	$(BIN)/nnjax generate $(RUN) "    def "

install: $(VENV)/installed-test

test: install
	JAX_PLATFORMS=cpu $(BIN)/pytest -n auto --maxprocesses 8 --dist worksteal -m "not slow"

test-slow: install
	JAX_PLATFORMS=cpu $(BIN)/pytest -n auto --maxprocesses 8 --dist worksteal -m slow

test-parity: install $(VENV)/installed-parity
	JAX_PLATFORMS=cpu $(BIN)/pytest tests/parity

test-notebooks: install $(VENV)/installed-notebooks
	JAX_PLATFORMS=cpu $(BIN)/pytest -n 2 -W default --nbmake notebooks

# JAX_PLATFORMS makes a missing GPU an error, where the GPU tests would otherwise skip.
test-gpu: install $(VENV)/installed-cuda
	JAX_PLATFORMS=cuda,cpu $(BIN)/pytest

# Each array gets an allocation of its own, so that a stray access shows. The sanitizer crashes with pytest's workers.
test-memcheck: install $(VENV)/installed-cuda
	JAX_PLATFORMS=cuda,cpu XLA_PYTHON_CLIENT_ALLOCATOR=platform compute-sanitizer --report-api-errors no \
		--error-exitcode 1 $(BIN)/python -m pytest tests/kernels/test_attention.py -k hopper

lint: $(VENV)/installed-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

benchmarks: install
	$(BIN)/python -m benchmarks

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

# One stamp for each extra of pyproject.toml.
$(VENV)/installed-%: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --no-compile --editable ".[$*]"
	touch $@
