# Every target sets up what it needs in $(VENV).
PYTHON ?= python3
VENV ?= .venv
# Extra requirements, such as PINS="jax==0.10.2", and arguments, such as ARGS="--data DIR".
PINS ?=
ARGS ?=

BIN := $(VENV)/bin
READY := $(VENV)/.installed

# Left out of `make test`, to keep it under ten minutes.
LONG := tests/train/test_split_matrix.py tests/test_language_model.py tests/test_examples.py \
	tests/checkpoint tests/train/test_processes.py tests/train/test_fsdp.py \
	tests/train/test_cut_batch.py tests/train/test_metrics_of_parts.py tests/switch/test_switch.py \
	tests/test_docs.py tests/test_study.py tests/diagnostics
H100 := .venv-h100

.PHONY: demo test test-long test-default-flags test-h100 lint docs bench accelerator h100 guide study \
	study-widths study-times study-bits

demo: $(READY)
	$(BIN)/python -m examples.digits $(ARGS)

test: $(READY)
	$(BIN)/python -m pytest -q -n 2 --dist worksteal $(addprefix --ignore=,$(LONG)) $(ARGS)

test-long: $(READY)
	$(BIN)/python -m pytest -q -n 2 --dist worksteal $(LONG) $(ARGS)

# All tests, with XLA as users have it, which takes longer.
test-default-flags: $(READY)
	$(BIN)/python -m pytest -q -n 2 --dist worksteal --default-xla-flags $(ARGS)

test-h100: $(H100)/.installed
	$(H100)/bin/python -m pytest -q -n 2 --default-xla-flags tests/h100 $(ARGS)

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: $(READY)
	NO_MKDOCS_2_WARNING=1 $(BIN)/mkdocs build --strict

bench: $(READY)
	$(BIN)/python -m benchmarks.run $(ARGS)

# It installs nothing: PYTHON must have JAX for the accelerator, and Optax.
accelerator:
	$(PYTHON) -m benchmarks.accelerator $(ARGS)

h100: $(H100)/.installed
	JAX_PLATFORMS=cpu $(H100)/bin/python -m benchmarks.h100 $(ARGS)

guide: $(READY)
	$(BIN)/python -m benchmarks.guide $(ARGS)

study: $(READY)
	$(BIN)/python -m benchmarks.study $(ARGS)

study-widths study-times study-bits: study-%: $(READY)
	$(BIN)/python -m benchmarks.study.$* $(ARGS)

$(READY): pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet --editable ".[dev]" $(PINS)
	touch $@

# The counts depend on XLA's version, so it is fixed.
$(H100)/.installed: pyproject.toml
	$(PYTHON) -m venv $(H100)
	$(H100)/bin/python -m pip install --quiet --editable . flax pytest pytest-xdist \
		"jax==0.10.2" "jax-cuda13-plugin[with-cuda]==0.10.2"
	touch $@
