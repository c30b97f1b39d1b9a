# Every target sets up what it needs in $(VENV).
PYTHON ?= python3
VENV ?= .venv
# The extra to install, more requirements, such as PINS="jax==0.10.2", and arguments, such as
# ARGS="--data DIR".
EXTRA ?= dev
PINS ?=
ARGS ?=

# Installs leave the bytecode to the first import, and the tests' many processes then reuse it.
unexport PYTHONDONTWRITEBYTECODE
INSTALL := -m pip install --quiet --no-compile --editable

BIN := $(VENV)/bin
READY := $(VENV)/.installed
H100 := .venv-h100
PUBLIC := .venv-public
PYTEST := -m pytest -q -n 2 --dist worksteal

.PHONY: install install-h100 install-public demo test test-long test-compiler test-h100 \
	test-public lint docs bench accelerator accelerator-study h100 guide \
	study study-widths study-times study-bits

install: $(READY)

install-h100: $(H100)/.installed

install-public: $(PUBLIC)/.installed

demo: $(READY)
	$(BIN)/python -m examples.digits $(ARGS)

test: $(READY)
	$(BIN)/python $(PYTEST) -m "not slow" $(ARGS)

test-long: $(READY)
	$(BIN)/python $(PYTEST) -m slow $(ARGS)

# The other two have XLA compile quickly. These are the core, and what depends on JAX's version or
# on how XLA compiles for users.
test-compiler: $(READY)
	$(BIN)/python $(PYTEST) -m compiler --default-xla-flags $(ARGS)

test-h100: $(H100)/.installed
	$(H100)/bin/python $(PYTEST) --default-xla-flags tests/h100 $(ARGS)

test-public: $(PUBLIC)/.installed
	$(PUBLIC)/bin/python $(PYTEST) tests/public $(ARGS)

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: $(READY)
	NO_MKDOCS_2_WARNING=1 $(BIN)/mkdocs build --strict

bench: $(READY)
	$(BIN)/python -m benchmarks.run $(ARGS)

# It installs nothing: PYTHON must have JAX for the accelerator, Optax and Orbax.
accelerator:
	$(PYTHON) -m benchmarks.accelerator $(ARGS)

accelerator-study:
	$(PYTHON) -m benchmarks.accelerator.study $(ARGS)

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
	$(BIN)/python $(INSTALL) ".[$(EXTRA)]" $(PINS)
	touch $@

# The counts depend on XLA's version, so it is fixed.
$(H100)/.installed: pyproject.toml
	$(PYTHON) -m venv $(H100)
	$(H100)/bin/python $(INSTALL) . flax pytest pytest-xdist \
		"jax==0.10.2" "jax-cuda13-plugin[with-cuda]==0.10.2"
	touch $@

# transformers 4.57 is the last with Flax models. It needs an older tokenizers than the examples do.
$(PUBLIC)/.installed: pyproject.toml
	$(PYTHON) -m venv $(PUBLIC)
	$(PUBLIC)/bin/python $(INSTALL) . flax pytest pytest-xdist "transformers>=4.57,<5" $(PINS)
	touch $@
