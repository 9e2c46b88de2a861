# Every target but `gpu` sets up what it needs in build/venv, given Python and a C++ compiler.
PYTHON ?= python3
VENV ?= build/venv
COUNT ?= 100000
SEED ?= 0
RESULTS ?= build/gpu-results

BIN := $(abspath $(VENV))/bin
PIP := $(BIN)/python -m pip install --quiet --disable-pip-version-check
# Each worker loads PyTorch and starts threads of its own, so many would only crowd each other.
PYTEST := $(BIN)/python -m pytest -q -n logical --maxprocesses 4 --dist worksteal
# Folders count too: their times change when a file is removed.
SOURCES := CMakeLists.txt pyproject.toml \
           $(shell find binding core src -name __pycache__ -prune -o -print)
C_FILES := $(shell find benchmarks binding core cuda examples tests -name '*.h' -o -name '*.c' -o -name '*.cpp')

.PHONY: demo test test-slow fuzz architectures lint gpu clean
.NOTPARALLEL:

demo: $(VENV)/has-tilemul
	$(BIN)/tilemul demo

test: $(VENV)/has-tools $(VENV)/has-tilemul
	$(PYTEST) -m "not slow"

test-slow: $(VENV)/has-tools $(VENV)/has-tilemul
	$(PYTEST) -m slow

fuzz: $(VENV)/has-tools $(VENV)/has-tilemul
	cd tests && $(BIN)/python -m fuzz --count $(COUNT) --seed $(SEED)

architectures: $(VENV)/has-tools $(VENV)/has-tilemul
	ALL_ARCHITECTURES=1 $(PYTEST) tests/pytorch/test_torch_architectures.py

lint: $(VENV)/has-tools
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	@$(BIN)/clang-format --dry-run --Werror $(C_FILES)

gpu:
	bash .ci/gpu "$(PYTHON)" "$(RESULTS)"

clean:
	rm -rf build dist

$(VENV)/has-pip:
	$(PYTHON) -m venv $(VENV)
	@touch $@

# PyTorch first, or another package would bring in the newest.
$(VENV)/has-tools: requirements-dev.txt | $(VENV)/has-pip
	$(PIP) torch==2.13.0
	$(PIP) -r requirements-dev.txt
	@touch $@

$(VENV)/has-tilemul: $(SOURCES) | $(VENV)/has-pip
	@echo "Building tilemul; the first time takes about four minutes on two cores."
	$(PIP) .
	@touch $@
