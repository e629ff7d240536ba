PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
READY := $(VENV)/.ready
NATIVE := $(wildcard native/*) hatch_build.py
export TOOLS ?= .tools
# Tests start many processes, and each would compile the package anew.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: setup tools test test-all test-core test-gpu test-windows test-arm64 lint demo web bench wheels

setup: $(READY)

# Installing also compiles the kernels.
$(READY): pyproject.toml $(NATIVE)
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet --editable '.[dev]'
	touch $@

CONDA := micromamba create --yes --quiet --override-channels --channel conda-forge

tools: $(TOOLS)/.ready js/dist/index.js

js/node_modules/.ready: js/package.json js/package-lock.json
	cd js && npm ci --silent --ignore-scripts
	touch $@

js/dist/index.js: js/node_modules/.ready $(wildcard js/src/*)
	cd js && npm run --silent build

# The C++ runtime, a software GPU, transformers.js, and the discontinued runtime as an oracle. Tests
# that need them are skipped without them, except in CI.
$(TOOLS)/.ready:
	$(CONDA) --prefix $(abspath $(TOOLS)) \
		'onnxruntime-cpp=*=*cpu*' nlohmann_json mesa-lavapipe libvulkan-loader
	npm install --silent --ignore-scripts --prefix $(TOOLS)/js @huggingface/transformers@4
	$(PYTHON) -m venv $(TOOLS)/old-runtime
	$(TOOLS)/old-runtime/bin/python -m pip install --quiet \
		onnxruntime-training-cpu==1.19.2 onnx==1.16.2 'numpy<2'
	touch $@

# PyTorch's idle threads would spin on the other workers' cores.
PYTEST := OMP_WAIT_POLICY=PASSIVE $(BIN)/pytest -q --numprocesses auto --maxprocesses 4 --dist loadfile

test: $(READY)
	$(PYTEST) -m 'not slow'

# By default the files with the fewest tests go last, and those are the slowest.
test-all: $(READY) tools
	$(PYTEST) --no-loadscope-reorder

# The core alone, on the newest Python and the oldest onnxruntime that are supported, beside the
# packages that Transformers 4 pins.
CORE := $(TOOLS)-core
CORE_TESTS := $(foreach name,arrays blockers compat control module rules stored_formats strangers \
	versions,$(wildcard tests/test_$(name).py tests/*/test_$(name).py))

test-core:
	test -d $(CORE) || $(CONDA) --prefix $(abspath $(CORE)) python=3.13 pip
	$(CORE)/bin/python -m pip install --quiet --editable . onnxruntime==1.24.4 onnx==1.19.1 \
		'transformers>=4.57,<5' hypothesis pytest pytest-xdist
	CORE_ONLY=1 $(CORE)/bin/python -m pytest -q --numprocesses 2 $(CORE_TESTS)

CPP := $(wildcard native/* benchmarks/*.cpp tests/helpers/kernel_checks/*.cpp tests/helpers/kernel_checks/*/*.h)
API_CHECK := tests/helpers/kernel_checks/same_api.cpp
API := $(TOOLS)/include/onnxruntime/core/session
X86 := $(filter x86_64,$(shell uname -m))
TIDY := $(BIN)/clang-tidy --quiet
TIDY_FLAGS := -- -std=c++20 -Wall -Wextra -Wno-psabi -Inative

# Only `isa.h` differs between instruction sets, so one small source serves for the other two. The
# check of the runtime's API needs the header from `make tools`.
lint: $(READY) js/node_modules/.ready
	cd js && npm run --silent lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo
	$(BIN)/clang-format --dry-run --Werror $(CPP)
	$(TIDY) $(filter-out %.h $(API_CHECK),$(CPP)) $(TIDY_FLAGS) $(if $(X86),-DISA_AVX2 -mavx2 -mfma)
	$(TIDY) native/adamw.cpp $(TIDY_FLAGS)
	$(if $(X86),$(TIDY) native/adamw.cpp $(TIDY_FLAGS) -DISA_AVX512VNNI -Itests/helpers/kernel_checks/stand_in)
	$(if $(wildcard $(API)),$(TIDY) $(API_CHECK) $(TIDY_FLAGS) -isystem $(API))

demo: $(READY)
	$(BIN)/onnxtrain finetune HuggingFaceTB/SmolLM2-135M-Instruct --data examples/lighthouse.jsonl \
		--output runs/demo --overwrite --epochs 8 --lr 1e-3
	$(BIN)/onnxtrain generate runs/demo --max-tokens 60 \
		--prompt "Hi, who am I talking to?" \
		--prompt "How much is a ticket for a grown-up?" \
		--prompt "Is it all right to come with a dog?"

BUNDLE ?= runs/web

runs/web: | $(READY)
	$(BIN)/onnxtrain bundle HuggingFaceTB/SmolLM2-135M-Instruct --output $@

web: $(BUNDLE) js/node_modules/.ready
	node js/demo/serve.mjs $(BUNDLE)

$(VENV)/.bench: $(READY)
	$(BIN)/python -m pip install --quiet --editable '.[bench]'
	touch $@

bench: $(VENV)/.bench
	@test -n "$(E2E)" || { echo "Usage: make bench E2E=FOLDER (see docs/performance.md)"; exit 2; }
	$(BIN)/python -m benchmarks "$(E2E)" $(OPTIONS)
	$(BIN)/python -m benchmarks.kernels

TARGETS ?= x86_64-linux aarch64-linux x86_64-windows aarch64-macos
BUILDER ?= $(BIN)/python

wheels: $(if $(filter $(BIN)/python,$(BUILDER)),$(READY))
	for target in $(TARGETS); do \
		ONNXTRAIN_TARGET=$$target $(BUILDER) -m hatchling build --target wheel || exit; done

test-windows:
	$(MAKE) wheels TARGETS=x86_64-windows
	PYTHON=$(BIN)/python tests/platforms/emulate.sh windows $(TOOLS)-platforms

test-arm64:
	$(MAKE) wheels TARGETS=aarch64-linux
	PYTHON=$(BIN)/python tests/platforms/emulate.sh arm64 $(TOOLS)-platforms

# In an environment of its own, since the GPU's runtime takes the place of the CPU's.
GPU := $(TOOLS)-gpu
GPU_RUNTIME ?= onnxruntime-gpu[cuda,cudnn]

test-gpu:
	$(PYTHON) -m venv $(GPU)
	$(GPU)/bin/python -m pip install --quiet --editable '.[bench]'
	$(GPU)/bin/python -m pip uninstall --quiet --yes onnxruntime onnxruntime-gpu
	$(GPU)/bin/python -m pip install --quiet '$(GPU_RUNTIME)'
	$(GPU)/bin/python -m pytest -q tests/runtime/on_gpu.py
	$(GPU)/bin/python -m benchmarks.gpu runs/gpu
