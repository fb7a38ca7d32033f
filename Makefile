# `make demo` and `make test` each do all their own set-up, in the ignored folders .venv and .toolchains.

PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
INSTALL := $(BIN)/python -m pip install --quiet --editable

# A GPU that is present must be usable, so its extra is installed too.
CUDA := $(shell nvidia-smi 2>/dev/null | sed -n 's/.*CUDA[A-Z ]* Version: *\([0-9]*\).*/\1/p' | head -n 1)
GPU_EXTRA := $(if $(CUDA),$(if $(filter 12,$(CUDA)),cuda12,cuda13),$(if $(wildcard /dev/kfd),hip))
# The emulator needs a C++ compiler, and the emu extra brings one.
COMPILER_EXTRA := $(if $(shell command -v c++ || command -v g++ || command -v clang++),,emu)

# The tests start hundreds of Pythons, each of which would compile every module again.
unexport PYTHONDONTWRITEBYTECODE

CPP_FILES = $(shell find kernel_src backends dispatcher tests examples -name '*.h' -o -name '*.cpp')

.PHONY: demo test test-sweeps test-check test-models test-gguf test-amd test-hopper test-isa lint format clean

demo: $(VENV)/.base
	$(BIN)/python examples/demo.py

# Left to itself, xdist starts the files with the fewest tests last, and some of those take longest.
test: $(VENV)/.dev
	scripts/install_toolchains.sh $(BIN)/python
	$(BIN)/python -m pytest --numprocesses auto --maxprocesses 8 --dist loadfile --no-loadscope-reorder -q -ra \
		$(PYTEST_ARGS)

# The cases that `test` leaves out for their time: see tests/sweeps.py.
test-sweeps: $(VENV)/.dev
	scripts/install_toolchains.sh $(BIN)/python
	$(BIN)/python -m pytest --numprocesses auto --maxprocesses 8 -q -ra -m sweep

# `test` gives four AMD architectures a part of each op's tests, and two compilers a part of the shipped kernels.
# This gives them all.
test-amd: $(VENV)/.dev
	scripts/install_toolchains.sh $(BIN)/python
	for compiler in hiprtc-7.2 clang; do DISPATCHER_PYTHON=$(BIN)/python scripts/with_amd_compiler.sh $$compiler \
		-m pytest --numprocesses auto --maxprocesses 8 -qm '' tests/backends/hip/test_shipped_kernels.py \
		tests/backends/test_architectures.py -k 'test_shipped_kernels or (spill and gfx)' || exit; done
	DISPATCHER_TEST_ALL_AMD=1 $(BIN)/python -m pytest --numprocesses auto --maxprocesses 8 -qm '' tests/ops \
		-k 'gfx90a or gfx950 or gfx1100 or gfx1201'

# `test` runs each feature of Hopper's kernels once on the emulator. This gives them all their ops' tests, sanitized.
test-hopper: $(VENV)/.dev
	DISPATCHER_TEST_HOPPER=1 DISPATCHER_EMU_SANITIZE=1 $(BIN)/python -m pytest --numprocesses auto --maxprocesses 8 \
		-qm '' tests/ops/fmha tests/ops/fmha_bwd tests/ops/reduce -k emu:sm_90

# `test` tries each of the check's planted faults twice. This gives the figures of docs/check.md, most on a GPU.
test-check: $(VENV)/.dev
	$(BIN)/python -m tests.check.evidence

# `test` holds a few of transformers' model families against `eager`. This holds them all, or those in FAMILIES.
test-models: $(VENV)/.dev
	$(BIN)/python -m tests.pytorch.sweep $(FAMILIES)

# `test` loads tiny GGUF files. This loads real ones, with llama.cpp as their quantizer and as the oracle.
test-gguf: export PATH := $(PATH):$(CURDIR)/.toolchains/llama.cpp/bin
test-gguf: $(VENV)/.dev
	command -v llama-quantize || "$$(command -v micromamba || command -v mamba || echo conda)" create -q -y \
		-p "$(CURDIR)/.toolchains/llama.cpp" --override-channels -c conda-forge 'llama.cpp=*=cpu*'
	$(BIN)/python -m pytest -qm '' -rP tests/pytorch/against_llama_cpp.py

# `test` executes a part of the AMD machine code. This executes all of the thorough suite's, from every compiler.
test-isa: $(VENV)/.dev
	scripts/install_toolchains.sh $(BIN)/python
	DISPATCHER_TEST_ISA_SUITE=thorough $(BIN)/python -m pytest --numprocesses auto --maxprocesses 8 -qm '' -ra \
		tests/backends/isa/test_kernels.py
	DISPATCHER_TEST_ISA_ARCHITECTURES='gfx90a gfx942 gfx950 gfx1100 gfx1201' $(BIN)/python -m pytest \
		--numprocesses auto --maxprocesses 8 -qm '' tests/authoring tests/kernel_src/cuda -k isa:

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/clang-format --dry-run --Werror $(CPP_FILES)
	$(BIN)/lint-imports
	$(BIN)/mypy

format: $(VENV)/.dev
	$(BIN)/ruff check --fix-only .
	$(BIN)/ruff format .
	$(BIN)/clang-format -i $(CPP_FILES)

clean:
	rm -rf $(VENV) .toolchains

$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11))' || \
		{ echo "$(PYTHON) is not Python 3.11 or later. Name one that is: make PYTHON=python3.12"; exit 2; }
	$(PYTHON) -m venv $(VENV)

$(VENV)/.base: pyproject.toml | $(BIN)/pip
	$(INSTALL) '.$(if $(GPU_EXTRA),[$(GPU_EXTRA)])'
	$(if $(COMPILER_EXTRA),$(INSTALL) '.[$(COMPILER_EXTRA)]')
	@touch $@

# The GPU's extra goes last, so that its CUDA version wins over the dev extra's.
$(VENV)/.dev: pyproject.toml | $(BIN)/pip
	$(INSTALL) '.[dev]'
	$(if $(GPU_EXTRA),$(INSTALL) '.[$(GPU_EXTRA)]')
	@touch $@ $(VENV)/.base
