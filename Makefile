# Every target but gpu-check installs what it needs. PYTHON names an interpreter to use in place of the one
# that .ci/create-venv finds for .python-version.
BIN := .venv/bin
SOURCES := pyproject.toml constraints.txt setup.py $(wildcard csrc/*)
LINUX := $(filter Linux,$(shell uname))
# No dependency is built from source. Modules are compiled to bytecode when they are first imported, so the
# cache must be writable: otherwise every test process would compile torch and transformers again.
unexport PYTHONDONTWRITEBYTECODE
INSTALL := -m pip install -q --only-binary :all: --no-compile
PYTEST := -m pytest -n auto --maxprocesses 4
# Omits the kernel tests of many steps or shapes. The rest launch every kernel that the interpreter can run.
SHORT_KERNEL_TESTS := tests/kernels -k "not (every_default_step or recorded_results or more_pairs_than \
	or correct_kernels_pass or larger_variant or ragged_strided or folds_and_permutations or halves_cover)"
PEERS := repeng==0.4.0 steering-vectors==0.12.2
LLAMA_CPP := llama.cpp=9222

# The lower bounds in pyproject.toml, which are the versions that GPU hosts run.
OLDEST_PYTHON := 3.12
OLDEST_PACKAGES := torch==2.11.0 "transformers[kernels]==5.17.0" triton==3.6.0
OLDEST := .venv-oldest/bin/python
TEST_TOOLS := hypothesis matplotlib pytest pytest-benchmark pytest-timeout pytest-xdist scikit-learn
SMOKE_TESTS := tests/test_smoke.py tests/models/test_hub_kernels.py

VLLM_PYTHON := 3.14
# Each of vLLM's processes imports thousands of modules, so they must be able to cache bytecode.
VLLM_PYTEST := STEER_KERNELS_TEST_VLLM=1 PYTHONDONTWRITEBYTECODE= .venv-vllm/bin/python -m pytest tests/serving/engine

# What a GPU host with torch and transformers usually lacks. EXTRA names more packages.
HOST_PYTHON := $(OLDEST_PYTHON)
HOST_PLATFORM := manylinux_2_28_x86_64 manylinux2014_x86_64
HOST_PACKAGES := charset-normalizer gguf lazy-loader pydantic pydantic-core annotated-types typing-inspection \
	typing-extensions pytest-timeout pytest-xdist execnet $(PEERS) $(EXTRA)

.PHONY: demo runtimes test test-slow test-defaults test-simulated test-oldest test-vllm test-vllm-quick lint docs bench gpu-check offline-wheels

demo: .venv/installed
	$(BIN)/python python/demo.py

# Other programs that read our files. The tests against each one are skipped until it is installed.
runtimes: .venv/peers $(if $(shell command -v micromamba),.venv/llama)

# The kernels run in Triton's interpreter, which must be enabled before Triton is imported.
test: .venv/installed-dev
	PYTHONPATH=$(abspath .venv/peers) $(BIN)/python $(PYTEST) --dist loadfile -m "not (hub or slow)"
	$(if $(LINUX),TRITON_INTERPRET=1 $(BIN)/python $(PYTEST) $(SHORT_KERNEL_TESTS))

# Every kernel test in the interpreter.
.PHONY: test-kernels test-kernels-oldest
test-kernels: .venv/installed-dev
	TRITON_INTERPRET=1 $(BIN)/python $(PYTEST) tests/kernels

test-kernels-oldest: .venv-oldest/installed
	TRITON_INTERPRET=1 $(OLDEST) $(PYTEST) tests/kernels

# Pretrained models, several ranks, and the kernels' machine code.
test-slow: .venv/installed-dev
	$(BIN)/python $(PYTEST) --dist loadfile -m "hub or slow"

# `tune` with every default on a pretrained model. It takes minutes, so it runs alone, on all cores.
test-defaults: .venv/installed-dev
	$(BIN)/python -m pytest tests/tuning/check_defaults.py

# The compiled kernels in a simulator, then the small GPU tests on fake CUDA tensors. GPU_SIM is its launcher.
test-simulated: .venv/installed-dev
	$(if $(GPU_SIM),,$(error set GPU_SIM to the simulator's launcher))
	PYTHONDONTWRITEBYTECODE=1 $(GPU_SIM) -- $(BIN)/python $(PYTEST) tests/kernels
	PYTHONDONTWRITEBYTECODE=1 $(GPU_SIM) -- $(BIN)/python $(PYTEST) -p gpusim.fakecuda tests/gpu \
		--ignore tests/gpu/test_headline.py --ignore tests/gpu/test_full_size.py

# A smoke test, and the kernels in the compiler and the interpreter, on the oldest supported versions.
test-oldest: .venv-oldest/installed
	$(OLDEST) $(PYTEST) $(SMOKE_TESTS) tests/test_compiled_kernels.py
	TRITON_INTERPRET=1 $(OLDEST) $(PYTEST) $(SHORT_KERNEL_TESTS)

# The plug-in inside vLLM, on a CPU.
test-vllm: .venv-vllm/installed
	$(VLLM_PYTEST)

test-vllm-quick: .venv-vllm/installed
	$(VLLM_PYTEST) -m "not slow"

lint: .venv/installed-dev
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

# Regenerates docs/api.md. A test fails if it is stale.
docs: .venv/installed-dev
	$(BIN)/python -m docs.generate_api

bench: .venv/installed-dev .venv/peers
	PYTHONPATH=.venv/peers $(BIN)/python -m bench.results $(ARGS)
	$(BIN)/python -m bench.report

# Offline: it installs nothing, and uses .venv only if `make test` or `make bench` has created it.
gpu-check:
	$(if $(wildcard .venv/installed-dev),$(BIN)/python,$(or $(PYTHON),python3)) -m bench.gpu_check $(ARGS)

# Unpacked wheels for an offline GPU host. Copy the checkout to it, and run with PYTHONPATH=offline-wheels.
# pydantic requires one exact pydantic-core, so constraints.txt pins both.
offline-wheels: .venv/created
	rm -rf $@
	$(BIN)/python $(INSTALL) --no-deps -c constraints.txt --target $@ \
		--python-version $(HOST_PYTHON) $(HOST_PLATFORM:%=--platform %) $(HOST_PACKAGES)

.venv/created: .python-version
	PYTHON=$(PYTHON) .ci/create-venv $$(cat $<) .venv
	touch $@

.venv/installed: $(SOURCES) .venv/created
	$(BIN)/python $(INSTALL) -c constraints.txt -e .
	touch $@

.venv/installed-dev: $(SOURCES) .venv/created
	$(BIN)/python $(INSTALL) -c constraints.txt -e ".[dev]"
	touch $@ .venv/installed

# The pins hold here too, except for OLDEST_PACKAGES and huggingface_hub, which that transformers caps.
# Only the dependencies are installed, since a build would replace the library that running tests have loaded.
.venv-oldest/installed: pyproject.toml constraints.txt
	PYTHON= .ci/create-venv $(OLDEST_PYTHON) $(@D)
	grep -vE '^(torch|transformers|triton|huggingface_hub)==' constraints.txt > $(@D)/constraints.txt
	$(OLDEST) -c "import sys, tomllib; print(*tomllib.load(sys.stdin.buffer)['project']['dependencies'], sep='\n')" \
		< pyproject.toml > $(@D)/requirements.txt
	$(OLDEST) $(INSTALL) -c $(@D)/constraints.txt -r $(@D)/requirements.txt $(OLDEST_PACKAGES) $(TEST_TOOLS)
	touch $@

# uv, because it can omit dependencies. vLLM's own pins replace constraints.txt. The tests use the checkout.
.venv-vllm/installed: pyproject.toml tests/serving/engine/excluded-packages.txt
	PYTHON= .ci/create-venv $(VLLM_PYTHON) $(@D)
	$(@D)/bin/python $(INSTALL) uv
	$(@D)/bin/uv pip install -q --system-certs --no-cache --python $(@D) --only-binary :all: \
		-r $< --extra vllm --excludes $(word 2,$^) hypothesis pytest pytest-timeout pytest-xdist
	touch $@

# Without their dependencies, so that the peers run on the same torch and transformers as we do.
.venv/peers: | .venv/created
	$(BIN)/python $(INSTALL) --no-deps --target $@ $(PEERS) || { rm -rf $@; false; }

.venv/llama: | .venv/created
	micromamba create -q -y -p $(abspath $@) -c conda-forge $(LLAMA_CPP) || { rm -rf $@; false; }
