PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
READY := $(VENV)/.ready
export TOOLS ?= .tools

.PHONY: setup tools test test-all lint demo bench

setup: $(READY)

$(READY): pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet --editable '.[dev]'
	touch $@

# The C++ runtime and a software Vulkan driver. Tests that need them are skipped without them.
tools: $(TOOLS)/.ready

$(TOOLS)/.ready:
	micromamba create --yes --quiet --prefix $(abspath $(TOOLS)) --override-channels --channel conda-forge \
		'onnxruntime-cpp=*=*cpu*' nlohmann_json mesa-lavapipe libvulkan-loader
	touch $@

PYTEST := $(BIN)/pytest -q --numprocesses auto --maxprocesses 4 --dist loadfile

test: $(READY)
	$(PYTEST) -m 'not slow'

test-all: $(READY) tools
	$(PYTEST)

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo

demo: $(READY)
	$(BIN)/onnxtrain finetune HuggingFaceTB/SmolLM2-135M-Instruct --data examples/lighthouse.jsonl \
		--output runs/demo --overwrite --epochs 8 --lr 1e-3
	$(BIN)/onnxtrain generate runs/demo --max-tokens 60 \
		--prompt "Hi, who am I talking to?" \
		--prompt "How much is a ticket for a grown-up?" \
		--prompt "Is it all right to come with a dog?"

$(VENV)/.bench: $(READY)
	$(BIN)/python -m pip install --quiet --editable '.[bench]'
	touch $@

bench: $(VENV)/.bench
	@test -n "$(E2E)" || { echo "Usage: make bench E2E=FOLDER (see docs/performance.md)"; exit 2; }
	$(BIN)/python -m benchmarks "$(E2E)" $(OPTIONS)
