# The project's commands. Each installs what it lacks and builds into build/.
#
#   make demo     compiles a Qwen3-30B-A3B layer, checks it and times it
#   make train    trains a small MoE; ARGS="--target cuda" takes the GPU
#   make build    builds the tools into build/bin
#   make test     runs every test, then the linters
#   make lint     runs the linters; `make format` fixes the layout they ask for
#   make bench    times layers and training steps beside their peers; options go
#                 in ARGS="...", and ARGS=--training takes the steps alone
#   make wheel    builds a wheel of the Python package and the tools, in build/dist
#   make gpu-bundle   packs the tools and tests for a GPU host with no MLIR
#   make clean    removes build/

SHELL := bash
.SHELLFLAGS := -euo pipefail -c
.NOTPARALLEL:
.PHONY: demo train build test lint format bench wheel gpu-bundle clean build-tests configure configure-tests venv empty-venv

JOBS ?= $(shell getconf _NPROCESSORS_ONLN)
HOST_PYTHON ?= 3.12
BUILD = cmake --build build --parallel $(JOBS)
PYTHON = .venv/bin/python
INSTALL = $(PYTHON) -m pip install --quiet --disable-pip-version-check --requirement
SOURCE_FOLDERS = $(wildcard examples include lib python-bindings test tools)
FIND_SOURCES = find $(SOURCE_FOLDERS) -name '*.c' -print0 -o -name '*.cpp' -print0
FIND_SOURCES_AND_HEADERS = $(FIND_SOURCES) -o -name '*.h' -print0

# Puts LLVM 22's programs first on the path, and Triton's ptxas last, for
# machines with no CUDA toolkit.
TEST_PATH = PATH="$$(cmake/setup.sh test)/bin:$$PATH:$$(echo \
  "$$PWD"/.venv/lib/python*/site-packages)/triton/backends/nvidia/bin"

demo: configure
	$(BUILD) --target moe-compile moe-run moe-ceilings
	@examples/demo.sh

train: configure
	$(BUILD) --target moe-compile train
	build/bin/moe-compile examples/train.mlir '--grad=weight.*' --function model $(ARGS) -o build/train.so
	build/bin/train build/train.so

build: configure
	$(BUILD)

test: build-tests
	$(TEST_PATH) $(BUILD) --target check-moe-lit
	$(TEST_PATH) ctest --test-dir build --parallel $(JOBS) --output-on-failure --no-tests=error
	$(TEST_PATH) $(PYTHON) -m pytest --quiet --numprocesses $(JOBS)
	$(MAKE) --no-print-directory --assume-old build-tests lint

# clang-tidy reads the build's generated and precompiled headers.
lint: build-tests
	$(PYTHON) -m ruff check
	$(PYTHON) -m ruff format --check
	$(PYTHON) -m mypy
	$(FIND_SOURCES_AND_HEADERS) | $(TEST_PATH) xargs -0 clang-format --dry-run --Werror
	$(FIND_SOURCES) | $(TEST_PATH) xargs -0 -n 1 -P $(JOBS) clang-tidy -p build --quiet

format: venv
	$(PYTHON) -m ruff check --select I --fix
	$(PYTHON) -m ruff format
	$(FIND_SOURCES_AND_HEADERS) | $(TEST_PATH) xargs -0 clang-format -i

bench: venv configure
	@cmake/setup.sh bench >/dev/null
	$(INSTALL) tools/bench/requirements.txt
	$(BUILD) --target moe-import moe-compile moe-run moe-ceilings moe-python
	PYTHONPATH=tools $(PYTHON) -m bench $(ARGS)

wheel: empty-venv configure
	CMAKE_BUILD_PARALLEL_LEVEL=$(JOBS) $(PYTHON) -m pip wheel --disable-pip-version-check \
	  --verbose --no-deps --wheel-dir build/dist .

gpu-bundle: configure-tests
	$(BUILD) --target gpu-bundle-programs
	tools/gpu-bundle/pack.sh build $(PYTHON) $(HOST_PYTHON)

clean:
	rm -rf build

# .venv finds the package by a relative path, so each checkout that links to it sees its own.
build-tests: configure-tests
	$(BUILD)
	echo ../../../../build/python >"$$(echo .venv/lib/python*/site-packages)/moe_mlir.pth"

configure:
	@cmake/configure.sh build

configure-tests: venv
	@$(TEST_PATH) cmake/configure.sh test

venv: empty-venv
	$(INSTALL) requirements.txt

empty-venv:
	@cmake/setup.sh test >/dev/null
	@test -e .venv/bin/pip || python3 -m venv .venv
