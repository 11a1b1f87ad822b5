PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
# For the benchmarks: a folder that holds multi30k/ and newstest2014/.
DATA ?= data
OUT ?= runs/gpu-report
# For make test: some of the tests' files or folders, in place of all.
TESTS ?=
KERNEL_TESTS := $(patsubst %,tests/kernels/cpu/test_%.py,matmul candidates attention store training)
# The compiler as users have it, which the other tests trade for time.
OPTIMIZING := JAX_DISABLE_MOST_OPTIMIZATIONS=0 XLA_FLAGS=

.PHONY: demo example test test-slow test-sanitized test-wheel test-browser test-peers test-large test-compile test-compile-small test-gpu gpu-report check format bench docs

demo: $(VENV)/installed
	$(BIN)/python train.py --out runs/demo

example: $(VENV)/installed
	$(BIN)/transformer train --config docs/example/qa.toml --train docs/example/qa.tsv --out runs/qa
	echo "什么是机器学习？" | $(BIN)/transformer decode --model runs/qa
	$(BIN)/transformer trace --model runs/qa --text "什么是机器学习？" --output runs/qa/trace.html

test: $(VENV)/installed-dev
	$(BIN)/python -m pytest -q -n 2 --dist loadfile $(TESTS)

test-slow: $(VENV)/installed-dev
	$(BIN)/python -m pytest -q -n 2 -m slow

# Python isn't built with AddressSanitizer, so its library is preloaded, with the C++ one whose exceptions it wraps.
# A report ends the process, and would be lost if pytest captured the file descriptors.
test-sanitized: $(VENV)/installed-dev
	CXX=g++ CXXFLAGS="-fsanitize=address -O1 -g1" ASAN_OPTIONS=detect_leaks=0 \
	LD_PRELOAD="$$(g++ -print-file-name=libasan.so) $$(g++ -print-file-name=libstdc++.so)" \
	$(BIN)/python -m pytest -q --capture=sys $(KERNEL_TESTS)

test-wheel: $(VENV)/installed-dev
	$(BIN)/python -m pytest -q -m wheel tests/kernels/cpu/test_wheel.py

# Needs chromium on the PATH.
test-browser: $(VENV)/installed-dev $(VENV)/installed-browser
	$(BIN)/python -m pytest -q -m browser tests/tracing

test-peers: $(VENV)/installed-dev $(VENV)/installed-peers
	$(OPTIMIZING) $(BIN)/python -m pytest -q -n 2 -m peers

test-large: $(VENV)/installed-dev $(VENV)/installed-peers
	$(OPTIMIZING) $(BIN)/python -m pytest -q -m large

# Compiles for GPUs that needn't be here, and lowers for a TPU.
test-compile: $(VENV)/installed-dev $(VENV)/installed-compile
	$(OPTIMIZING) $(BIN)/python -m pytest -q -n 2 -m "compile or compile_full" tests/benchmark

test-compile-small: $(VENV)/installed-dev $(VENV)/installed-compile
	$(OPTIMIZING) $(BIN)/python -m pytest -q -n 2 -m compile tests/benchmark

# The processes share the card, and check it against the CPU.
test-gpu: $(VENV)/installed-dev $(VENV)/installed-cuda
	$(OPTIMIZING) TEST_PLATFORMS=cuda,cpu XLA_PYTHON_CLIENT_PREALLOCATE=false \
	$(BIN)/python -m pytest -q -n 4 -m gpu tests/gpu

# This installs nothing, so that it needs no network. It uses the virtual environment if there is one.
gpu-report:
	$(or $(wildcard $(BIN)/python),$(PYTHON)) benchmarks/accelerator.py --report $(OUT) --minutes 9 $(FLAGS)

bench: $(VENV)/installed-peers
	$(BIN)/python benchmarks/decoding.py --data $(DATA)/newstest2014 --json runs/bench/decoding.json
	$(BIN)/python benchmarks/training.py --data $(DATA)/multi30k --json runs/bench/training.json
	$(BIN)/python benchmarks/accelerator.py --small --json runs/bench/accelerator.json

# MkDocs refuses a config file inside its docs folder, unless it reads the file from standard input.
docs: $(VENV)/installed-docs
	$(BIN)/mkdocs build --strict --config-file - < docs/mkdocs.yml

check: $(VENV)/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

format: $(VENV)/installed-dev
	$(BIN)/ruff format .
	$(BIN)/ruff check --fix .

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/installed: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install -q -e .
	touch $@

$(VENV)/installed-%: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install -q -e ".[$*]"
	touch $@
