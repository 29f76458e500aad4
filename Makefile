# A thin front to CMakePresets.json and scripts/. `make help` lists the targets.
MAKEFLAGS += --no-print-directory
.NOTPARALLEL:
.PHONY: all demo demo-recovery \
        test test-slow test-package test-launchers test-libtorch test-nccl gpu-check \
        deps peers slow-links bench-scale install package lint format coverage abi-check \
        abi-baseline test-safetensors test-python wheel test-wheel clean help

all: ## Build everything into build/
	@scripts/build

demo: ## Train on the handwritten digits: on every GPU, or else on two host ranks
	@scripts/demo

demo-recovery: ## Train on four ranks while some are killed and replaced
	@scripts/demo-recovery

test: ## Run the quick tests; without a GPU, CUDA code runs on gpusim
	@scripts/test -LE 'slow|large'

test-slow: ## Run the long tests: soaks, fuzzers and huge sizes
	@scripts/test -L slow -LE large

test-package: ## Install, pack, and use the result from other projects
	@scripts/test -L package

test-launchers: ## Run jobs under torchrun, MPI and Slurm, and across namespaces (needs root)
	@scripts/test -L launchers

test-libtorch: ## Compare the LibTorch adapter with DDP (needs PyTorch)
	@scripts/test-libtorch

test-python: ## Test the Python package, on the CPU and on gpusim (fetches PyTorch and distilgpt2)
	@scripts/test-python

test-wheel: wheel ## Install that wheel, and use it with CUDA 12's libraries, 13's and neither
	@scripts/test-wheel

test-nccl: ## Run the suite as the oldest NCCL, and load NVIDIA's own (downloads 900 MB)
	@scripts/test -L nccl

test-safetensors: ## Exchange checkpoints with Python's safetensors (downloads a 47 MB model)
	@scripts/test-safetensors

gpu-check: ## Check and measure on real GPUs, offline; without one, rehearse on gpusim
	@scripts/gpu-check

deps: ## Put what gpu-check needs into .deps/, to carry to a machine without a network
	@scripts/deps

peers: ## Measure gradsync beside DDP, MPI and plain NCCL
	@scripts/peers

slow-links: ## Compare local SGD, 16-bit wires and low rank: bytes and accuracy
	@scripts/build slow-links

bench-scale: ## Measure joining many ranks and committing many tensors
	@scripts/build bench-scale

install: ## Install into PREFIX (default /usr/local)
	@scripts/install $(PREFIX)

package: ## Make a .deb and a .tar.gz in build/
	@scripts/build package

wheel: ## Make one manylinux wheel in dist/, for CUDA 12 and 13 (needs micromamba)
	@scripts/wheel

lint: ## Check formatting, C, shell and Python
	@scripts/lint

format: ## Format the C, C++ and Python sources
	@scripts/lint reformat

coverage: ## Report the quick tests' line coverage of src/ (needs gcovr)
	@scripts/coverage

abi-check: ## Compare the library's ABI with the baseline (needs libabigail)
	@scripts/abi check

abi-baseline: ## Record compatible additions in the ABI baseline
	@scripts/abi refresh

clean: ## Remove the build directories
	rm -rf build build-*/ dist

help: ## Show this list
	@awk -F ':.*## ' '/^[a-z-]+:.*## / { printf "make %-15s %s\n", $$1, $$2 }' Makefile
	@echo
	@echo 'Variables: PRESET (see `cmake --list-presets`), CMAKE_FLAGS, CTEST_FLAGS, JOBS, PYTHON.'
