PYTHON ?= python3
VENV ?= .venv
MODEL ?= HuggingFaceTB/SmolLM2-135M-Instruct
# Test processes. Each needs about 3 GB of memory.
JOBS ?= 2

BIN := $(VENV)/bin
OLDEST := .venv-oldest
CSRC := $(wildcard csrc/*.cpp csrc/*/*)
BUILD_INPUTS := pyproject.toml setup.py $(CSRC)
TEST_INPUTS := $(VENV)/dev.installed $(VENV)/toolkits.installed $(VENV)/compared.installed
OLDEST_INPUTS := $(OLDEST)/test.installed $(OLDEST)/toolkits.installed
PYTEST := -m pytest --numprocesses $(JOBS) --dist worksteal

# Recipes read these from the environment, so that the shell takes no part of them for a command.
export ARCH FAMILY MODEL OUTPUT STAGE

.PHONY: demo test test-quick test-full test-oldest lint docs supported-models fingerprints fingerprints-nemo bench gpu wheel

demo: $(VENV)/demo.installed
	$(BIN)/python examples/demo.py --model "$$MODEL"

test: $(TEST_INPUTS)
	$(BIN)/python $(PYTEST)

test-quick: $(TEST_INPUTS)
	$(BIN)/python $(PYTEST) -m 'quick and not compiles'

test-full: $(TEST_INPUTS) $(OLDEST)/test.installed
	$(BIN)/python $(PYTEST) --full
	$(OLDEST)/bin/python $(PYTEST) --full tests/ptx

test-oldest: $(OLDEST_INPUTS)
	$(OLDEST)/bin/python $(PYTEST) -m quick

docs: $(VENV)/dev.installed
	$(BIN)/python -m sphinx --fresh-env --fail-on-warning --quiet docs build/docs

# One process for each stack, which sees every class that is patched. Only the oldest imports NeMo's encoder.
supported-models: $(TEST_INPUTS) $(OLDEST_INPUTS)
	$(OLDEST)/bin/python -m pytest -p supported_models --save-patched=build/patched.json -m torchscript tests/adapters/test_patch_toolkit_models.py
	$(BIN)/python -m pytest --full -p supported_models --load-patched=build/patched.json tests/adapters tests/experts/test_experts_survey.py tests/experts/test_experts_patch.py

fingerprints: $(VENV)/dev.installed $(VENV)/toolkits.installed
	$(BIN)/python tests/support/record_fingerprints.py $$FAMILY

# Importing NeMo's encoder calls torch.jit.script, which the latest torch lacks.
fingerprints-nemo: $(OLDEST)/test.installed $(OLDEST)/toolkits.installed
	$(OLDEST)/bin/python tests/support/record_fingerprints.py nemo

bench: $(VENV)/dev.installed
	$(BIN)/python -m sublayers bench

# It needs no torch. setuptools would ship whatever an earlier build left in its folders.
wheel: | $(BIN)/python
	rm -rf build/lib.* build/bdist.*
	SUBLAYERS_LABEL=1 SUBLAYERS_REQUIRE_CUDA=1 TORCH_CUDA_ARCH_LIST="$${ARCH:-$$TORCH_CUDA_ARCH_LIST}" \
		$(BIN)/python -m pip wheel --no-deps --wheel-dir dist .

# Installs nothing from the network: it uses the torch of $(PYTHON).
gpu:
	$(PYTHON) benchmarks/gpu.py $${STAGE:+"$$STAGE"} $${OUTPUT:+--output "$$OUTPUT"}

# mypy does not follow setup.py's package_dir, so it reads a tree of links laid out as installed.
lint: $(VENV)/dev.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/clang-format --dry-run --Werror $(CSRC) benchmarks/standin/libcuda.c $(filter-out %.py %__pycache__,$(wildcard tests/host_cuda/*))
	rm -rf build/typed && mkdir -p build/typed/sublayers
	ln -s "$(CURDIR)"/python/sublayers/* "$(CURDIR)"/triton_kernels build/typed/sublayers
	MYPYPATH=build/typed $(BIN)/mypy -p sublayers
	MYPYPATH=build/typed $(BIN)/mypy setup.py examples $(filter-out benchmarks/test_%,$(wildcard benchmarks/*.py))

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/demo.installed: $(BUILD_INPUTS) | $(BIN)/python
	$(BIN)/python -m pip install --editable '.[demo]'
	touch $@

$(VENV)/dev.installed: $(BUILD_INPUTS) | $(BIN)/python
	$(BIN)/python -m pip install --editable '.[bench,demo,docs,examples,hosts,lint,test]'
	touch $@ $(VENV)/demo.installed

# What tests compare with, kept out of the environment: speech toolkits, CuTe's headers, a second torch.
INSTALL_INTO := -m pip install --quiet --upgrade --no-deps --no-compile --target

# ESPnet declares Python below 3.14, but its encoders run on newer ones.
%/toolkits.installed: tests/speech-hosts.txt | %/bin/python
	$*/bin/python $(INSTALL_INTO) build/hosts/$(notdir $*) --ignore-requires-python --requirement $<
	touch $@

$(VENV)/compared.installed: | $(BIN)/python
	$(BIN)/python $(INSTALL_INTO) build/headers nvidia-cutlass==4.2.0.0
	$(BIN)/python $(INSTALL_INTO) build/other-torch torch==2.15.0
	touch $@

# PYENV_VERSION lets pyenv's shim find a Python 3.12 that is installed but not selected.
$(OLDEST)/bin/python:
	PYENV_VERSION=3.12 python3.12 -m venv $(OLDEST)

# The TorchScript tests run only here, and patch the blocks of timm and g-mlp-pytorch.
$(OLDEST)/test.installed: $(BUILD_INPUTS) | $(OLDEST)/bin/python
	$(OLDEST)/bin/python -m pip install 'torch==2.11.*' 'torchvision==0.26.*' 'triton==3.6.*' 'transformers==5.17.*' \
		g-mlp-pytorch timm --editable '.[test]'
	touch $@
