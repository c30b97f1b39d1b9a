# Every target sets up what it needs in $(VENV).
PYTHON ?= python3
VENV ?= .venv
# Extra requirements, such as PINS="jax==0.10.2", and arguments, such as ARGS="--data DIR".
PINS ?=
ARGS ?=

BIN := $(VENV)/bin
READY := $(VENV)/.installed

.PHONY: demo test lint docs bench guide study

demo: $(READY)
	$(BIN)/python -m examples.digits $(ARGS)

test: $(READY)
	$(BIN)/python -m pytest -q -n 2 --dist worksteal $(ARGS)

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: $(READY)
	NO_MKDOCS_2_WARNING=1 $(BIN)/mkdocs build --strict

bench: $(READY)
	$(BIN)/python -m benchmarks.run $(ARGS)

guide: $(READY)
	$(BIN)/python -m benchmarks.guide $(ARGS)

study: $(READY)
	$(BIN)/python -m benchmarks.study $(ARGS)

$(READY): pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet --editable ".[dev]" $(PINS)
	touch $@
