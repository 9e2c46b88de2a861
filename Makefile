# Every target but `gpu` sets up what it needs under build/, given Python and a C++ compiler.
# `wheels` also needs micromamba and Wine.
PYTHON ?= python3
VENV ?= build/venv
COUNT ?= 100000
SEED ?= 0
MARKS ?= not slow
SYSTEMS ?= linux windows
RESULTS ?= build/gpu-results

# pip compiles no bytecode here, so Python must keep what it compiles: many tests start a process,
# and each would compile PyTorch anew.
unexport PYTHONDONTWRITEBYTECODE
BIN := $(abspath $(VENV))/bin
PIP := $(BIN)/python -m pip install --quiet --disable-pip-version-check --no-compile
BUILD_NEEDS := $(shell sed -n 's/^requires = \[\(.*\)\]/\1/p' pyproject.toml | tr -d ,) cmake ninja
# Installs tilemul with the instruction sets $(1). An isolated build would get the headers in a new
# folder each time, and recompile the binding. The build folder is not pyproject.toml's, so that a
# later `pip install .` or wheel does not inherit the instruction sets.
INSTALL = SKBUILD_BUILD_DIR=build/make CMAKE_ARGS="-DTILEMUL_ISAS=$(1) $$CMAKE_ARGS" \
          $(PIP) --no-build-isolation .
# Each worker loads PyTorch and starts threads of its own, so many would only crowd each other.
# For the same reason, idle OpenMP threads sleep at once.
PYTEST := OMP_WAIT_POLICY=passive $(BIN)/python -m pytest -q -n logical --maxprocesses 4 --dist worksteal
# Folders count too: their times change when a file is removed.
SOURCES := CMakeLists.txt pyproject.toml \
           $(shell find binding core src -name __pycache__ -prune -o -print)
C_FILES := $(shell find benchmarks binding core cuda examples tests tools \
                        -name '*.h' -o -name '*.c' -o -name '*.cpp')

.PHONY: demo test test-slow fuzz architectures scipy-suite lint docs wheels gpu clean
.NOTPARALLEL:

# The demo needs only this processor's kernels, but keeps a complete build if there is one.
demo: $(if $(wildcard $(VENV)/has-tilemul),$(VENV)/has-tilemul,$(VENV)/has-tilemul-for-host)
	$(BIN)/tilemul demo

test: $(VENV)/has-tools $(VENV)/has-tilemul
	$(PYTEST) -m "$(MARKS)"

test-slow: $(VENV)/has-tools $(VENV)/has-tilemul
	$(PYTEST) -m slow

fuzz: $(VENV)/has-tools $(VENV)/has-tilemul
	cd tests && $(BIN)/python -m fuzz --count $(COUNT) --seed $(SEED)

architectures: $(VENV)/has-tools $(VENV)/has-tilemul
	ALL_ARCHITECTURES=1 $(PYTEST) tests/pytorch/test_torch_architectures.py

scipy-suite: $(VENV)/has-tools $(VENV)/has-tilemul
	ALL_SCIPY_TESTS=1 $(PYTEST) tests/accelerate/test_scipy_suite.py tests/accelerate/test_filters.py

# mypy reads the stub that is generated from the binding.
lint: $(VENV)/has-tools $(VENV)/has-tilemul
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	@$(BIN)/clang-format --dry-run --Werror $(C_FILES)

# Material prints a notice on its own future otherwise. ruff, on the PATH, formats the signatures.
docs: build/docs-venv/has-tools
	PATH="$(abspath build/docs-venv)/bin:$$PATH" NO_MKDOCS_2_WARNING=1 mkdocs build --strict

wheels:
	bash .ci/wheels $(SYSTEMS)

gpu:
	bash .ci/gpu "$(PYTHON)" "$(RESULTS)"

clean:
	rm -rf build dist

build/docs-venv/has-tools: requirements-docs.txt
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/python -m pip install --quiet --disable-pip-version-check --no-compile -r $<
	@touch $@

$(VENV)/has-pip:
	$(PYTHON) -m venv $(VENV)
	@touch $@

$(VENV)/has-build-tools: pyproject.toml | $(VENV)/has-pip
	$(PIP) $(BUILD_NEEDS)
	@touch $@

# PyTorch first, or another package would bring in the newest.
$(VENV)/has-tools: requirements-dev.txt | $(VENV)/has-build-tools
	$(PIP) torch==2.13.0
	$(PIP) -r requirements-dev.txt
	@touch $@

$(VENV)/has-tilemul: $(SOURCES) | $(VENV)/has-build-tools
	@echo "Building tilemul for every instruction set; the first time takes a few minutes."
	$(call INSTALL,)
	@touch $@

$(VENV)/has-tilemul-for-host: $(SOURCES) | $(VENV)/has-build-tools
	@echo "Building tilemul for this processor; the first time takes a few minutes."
	$(call INSTALL,host)
	@touch $@
