# Every target sets up what it needs. VENV, PYTHON and ARGS may be given, as in `make test ARGS="-k csv"`.
PYTHON ?= python3
VENV ?= .venv
OLDEST_PYTHON ?= python3.10
HEAVY := .venv-heavy
OLDEST := .venv-oldest
LAB := tests/labs
BIN := $(VENV)/bin

# The tests start hundreds of interpreters, and each would compile the package again.
unexport PYTHONDONTWRITEBYTECODE

# More workers than cores, since many tests wait for timeouts and servers.
PYTEST := $(BIN)/pytest --numprocesses=3 --dist=worksteal
SLURM_TESTS := tests/cluster/test_slurm.py

.PHONY: demo test test-fast test-slurm test-all test-heavy test-clusters test-browser test-cuda-lab test-oldest lint bench storm

demo: $(VENV)/.demo
	$(BIN)/vissl-tb demo

test: $(VENV)/.dev
	$(PYTEST) --ignore=$(SLURM_TESTS) $(ARGS)

test-fast: $(VENV)/.dev
	$(BIN)/pytest --numprocesses=2 -m "not slow" --ignore=tests/integrations $(ARGS)

test-slurm: $(VENV)/.dev
	REQUIRE_SLURM=1 $(BIN)/pytest --numprocesses=2 $(SLURM_TESTS) $(ARGS)

test-all: lint test test-slurm test-clusters test-browser test-heavy test-cuda-lab

# It needs Debian's `chromium`.
test-browser: $(VENV)/.dev
	$(BIN)/pytest $(LAB)/test_browser.py $(ARGS)

test-cuda-lab: $(HEAVY)/.installed $(OLDEST)/.installed
	$(LAB)/cuda/run.sh $(HEAVY) $(ARGS)
	$(LAB)/cuda/run.sh $(OLDEST) $(ARGS)

test-heavy: $(HEAVY)/.installed
	PATH="$(abspath $(HEAVY))/bin:$$PATH" pytest $(wildcard tests/heavy/test_*.py) $(ARGS)

# As root, with Debian's `slurmdbd` and `mariadb-server`. Each lab starts its daemons in namespaces that end with the tests.
test-clusters: export JOB_PYTHON := $(abspath $(BIN))/python
test-clusters: $(VENV)/.dev
	REQUIRE_SLURM=1 $(LAB)/debian13.sh $(BIN)/pytest --numprocesses=2 $(SLURM_TESTS) $(ARGS)
	$(LAB)/debian13.sh $(LAB)/htcondor.sh $(BIN)/pytest $(LAB)/test_htcondor.py $(ARGS)
	$(BIN)/pytest $(LAB)/test_accounting.py $(LAB)/test_endings.py $(LAB)/test_hosts.py $(ARGS)
	$(LAB)/gridengine.sh $(BIN)/pytest $(LAB)/test_gridengine.py $(ARGS)
	$(LAB)/mounts.sh $(BIN)/pytest $(LAB)/test_mounts.py $(ARGS)

test-oldest: $(OLDEST)/.installed
	$(OLDEST)/bin/pytest --numprocesses=2 --dist=loadfile --ignore=$(SLURM_TESTS) $(ARGS)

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
		pytest pytest-timeout mmengine stable-baselines3 transformers accelerate lightning tensorboardX optuna \
		'ray[tune]' skrl tianshou pytorch-ignite
	$(HEAVY)/bin/pip install --quiet --constraint constraints-heavy.txt --no-deps vissl classy-vision
	touch $@

$(OLDEST)/.installed: pyproject.toml constraints-oldest.txt
	test -x $(OLDEST)/bin/pip || $(OLDEST_PYTHON) -m venv $(OLDEST)
	$(OLDEST)/bin/pip install --quiet --constraint constraints-oldest.txt --editable '.[dev]'
	touch $@
