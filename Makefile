# Every target sets up what it needs. VENV, PYTHON and ARGS may be given, as in `make test ARGS="-k csv"`.
PYTHON ?= python3
VENV ?= .venv
HEAVY := .venv-heavy
BIN := $(VENV)/bin

.PHONY: demo test test-fast test-heavy lint bench storm

demo: $(VENV)/.demo
	$(BIN)/vissl-tb demo

test: $(VENV)/.dev
	$(BIN)/pytest --numprocesses=2 --dist=loadfile $(ARGS)

test-fast: $(VENV)/.dev
	$(BIN)/pytest --numprocesses=2 -m "not slow" $(ARGS)

test-heavy: $(HEAVY)/.installed
	PATH="$(abspath $(HEAVY))/bin:$$PATH" pytest $(wildcard tests/heavy/test_*.py) $(ARGS)

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy --strict vissl_tb
	$(BIN)/lint-imports --no-cache

bench: $(VENV)/.dev
	PYTHONPATH=tests $(BIN)/python -m benchmarks $(ARGS)

storm: $(VENV)/.dev
	$(BIN)/python tests/storm.py $(ARGS)

$(VENV)/.demo $(VENV)/.dev: $(VENV)/.%: pyproject.toml constraints.txt
	test -x $(BIN)/pip || $(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[$*]'
	touch $@

# VISSL needs torchvision, and pins an fvcore that is too old.
$(HEAVY)/.installed: pyproject.toml constraints-heavy.txt
	test -x $(HEAVY)/bin/pip || $(PYTHON) -m venv $(HEAVY)
	$(HEAVY)/bin/pip install --quiet --constraint constraints-heavy.txt --editable '.[vissl,deepspeed]' \
		pytest pytest-timeout
	$(HEAVY)/bin/pip install --quiet --constraint constraints-heavy.txt --no-deps vissl classy-vision
	touch $@
