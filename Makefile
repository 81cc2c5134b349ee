# Each command sets up its own environment in $(VENV), with CUDA wheels only if there is a GPU.
PYTHON ?= python3
VENV ?= .venv
CONSTRAINTS ?=
BIN := $(VENV)/bin
GPU := $(shell nvidia-smi -L 2>/dev/null | grep -m1 '^GPU')
INSTALL := $(BIN)/pip install --quiet --no-compile $(addprefix --constraint ,$(CONSTRAINTS))
PYTEST := $(BIN)/python -m pytest -n auto --maxprocesses 12 --dist loadfile -m "not (large or cards or plugin)"

# glibc then fills new memory with huge floats, so that reading it before it is written fails a test.
test example-test jax-test version-test fla-test trainer-test: export MALLOC_PERTURB_ = 128

# pip compiles no module, so Python has to keep those that it compiles.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test example-test fla-test lint benchmark notebooks stubs reference jax-test version-test compile-test mosaic-test install-test
.PHONY: trainer-test unverified verify refit

demo: $(VENV)/.demo
	$(BIN)/python examples/demo.py

EXAMPLE_TESTS := tests/examples tests/test_notebooks.py

test: $(VENV)/.dev
	$(PYTEST) $(addprefix --ignore ,$(EXAMPLE_TESTS) tests/trainers)
ifneq ($(GPU),)  # These need the card to themselves, so JAX must give back what it has used.
	$(BIN)/python -m pytest -m large tests/torch_bridge
	XLA_PYTHON_CLIENT_ALLOCATOR=platform $(BIN)/python -m pytest -m large --ignore tests/torch_bridge
endif

example-test: $(VENV)/.dev
	$(PYTEST) $(EXAMPLE_TESTS)

# The tests that lean on what JAX changes between versions, and need no Flax.
JAX_TESTS := tests/test_structure.py \
	$(addprefix tests/pallas_kernels/test_,interpreter.py lowering.py mosaic.py) \
	$(addprefix tests/q7x2_jax/core/test_,primitive.py sharding.py) \
	tests/q7x2_jax/ops/test_channel_gates.py::test_the_output_alone_of_one_chunk_from_a_constant_state \
	$(addprefix tests/torch_bridge/test_,exchange.py jax_op.py)

# Those, and the tests that lean on torch, Flax and transformers.
VERSION_TESTS := $(JAX_TESTS) tests/pallas_kernels/test_compile.py \
	$(filter-out %/test_serving.py,$(wildcard tests/equivalence/test_*.py)) \
	tests/q7x2_jax/cost/test_jax_estimate.py \
	$(addprefix tests/q7x2_jax/models/test_,checkpoints.py mesh.py size.py) \
	$(addprefix tests/q7x2_jax/nn/test_,parameters.py sharding.py) \
	$(addprefix tests/torch_bridge/core/test_,distributed.py ops.py) tests/torch_bridge/estimate \
	tests/torch_bridge/core/test_process.py::test_the_compile_cache_on_disk_follows_an_ops_defaults

jax-test: $(VENV)/.dev
	$(PYTEST) $(JAX_TESTS)

version-test: $(VENV)/.dev
	$(PYTEST) $(VERSION_TESTS) $(TESTS)

# FLA goes into a folder of its own, since stock transformers would use it in the other tests.
fla-test: $(VENV)/.dev
	$(INSTALL) --no-deps --upgrade --target $(VENV)/fla flash-linear-attention fla-core einops
	PYTHONPATH=$(VENV)/fla $(PYTEST) $(addprefix tests/torch_bridge/test_,fla_install.py fla_layers.py parallel.py)

# The JAX stacks hold JAX back, and need Python 3.12. SkyRL's own dependencies would bring in torch.
TRAINERS := $(VENV)/trainers

trainer-test: $(VENV)/.dev $(TRAINERS)/.ready
	$(INSTALL) trl==1.21.0
	$(PYTEST) tests/trainers/test_trl.py
	$(TRAINERS)/env/bin/python -m pytest -n 2 tests/trainers/test_recipes.py

compile-test: $(VENV)/.dev
	$(BIN)/python -m pytest -n auto --maxprocesses 12 -m cards tests/pallas_kernels

# The plugin goes into a folder of its own, so that JAX does not look for a GPU in other tests.
mosaic-test: $(VENV)/.dev
	version=$$($(BIN)/python -c 'import jaxlib; print(jaxlib.__version__)') \
		&& $(INSTALL) --no-deps --upgrade --target $(VENV)/plugin nvidia-cuda-nvcc nvidia-nvvm \
		jax-cuda13-plugin==$$version jax-cuda13-pjrt==$$version
	PYTHONPATH=$(VENV)/plugin JAX_PLATFORMS=cpu $(BIN)/python -m pytest -n 2 -m plugin \
		tests/torch_bridge/direct/test_mosaic_compiler.py

# Lowered code depends on the version of JAX, so this has an environment with that of the record.
RECORDED_JAX := $(shell sed -n 's/^jax: //p' tests/fingerprints/verified.txt)
LOWERING := $(VENV)/jax-$(RECORDED_JAX)

unverified: $(LOWERING)/.ready
	@$(LOWERING)/env/bin/python -m tests.fingerprints $(ARGS)

verify: $(VENV)/.dev
	$(PYTEST) -p tests.fingerprints.plugin $(TESTS)

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

benchmark: $(VENV)/.dev
	$(BIN)/python -m benchmarks $(ARGS)

stubs: $(VENV)/.dev
	$(BIN)/python -m tests.support.stubs

reference: $(VENV)/.dev
	$(BIN)/python -m tests.support.reference

refit: $(VENV)/.dev
	$(BIN)/python -m tests.support.refit

notebooks: $(VENV)/.dev
	$(BIN)/python notebooks/execute.py

install-test:
	sh .ci/install-test $(PYTHON) wheel
	sh .ci/install-test $(PYTHON) git

$(VENV)/.demo: pyproject.toml | $(VENV)/.torch
	$(INSTALL) --editable ".[torch,flax$(if $(GPU),$(comma)cuda)]"
	touch $@

$(VENV)/.dev: pyproject.toml | $(VENV)/.torch
	$(INSTALL) --editable ".[dev$(if $(GPU),$(comma)cuda)]"
	touch $@

# Makes $(@D)/env with Python 3.12 or later, which uv finds or else downloads, and installs into it.
define newer-python
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/pip install --quiet --upgrade pip uv
	PATH="$$PATH:$$(pyenv prefix 3.12 2>/dev/null)/bin" \
		$(@D)/bin/uv venv --quiet --clear --python '>=3.12' $(@D)/env
	$(@D)/bin/pip --python $(@D)/env install --quiet --no-compile --editable . $(1)
endef

$(LOWERING)/.ready: pyproject.toml
	$(call newer-python,jax==$(RECORDED_JAX) jaxlib==$(RECORDED_JAX))
	touch $@

$(TRAINERS)/.ready: pyproject.toml tests/trainers/requirements.txt
	$(call newer-python,--requirement tests/trainers/requirements.txt)
	$(@D)/bin/pip --python $(@D)/env install --quiet --no-compile --no-deps skyrl==0.5.0
	touch $@

# PyPI's torch for Linux brings gigabytes of CUDA libraries. Without a GPU, take a CPU build from
# pip's own sources, or else through uv, which knows PyTorch's index. If neither has one, or with
# `CPU_TORCH=`, the usual build follows.
CPU_TORCH ?= $(if $(GPU),,$(if $(filter Linux,$(shell uname -s)),torch==2.13.0+cpu))
$(VENV)/.torch:
	$(PYTHON) -m venv $(VENV)
ifneq ($(CPU_TORCH),)
	$(INSTALL) $(CPU_TORCH) 2>/dev/null \
		|| { $(INSTALL) uv && $(BIN)/uv pip install --quiet --python $(VENV) --torch-backend cpu $(CPU_TORCH); } \
		|| echo "No CPU build of torch was found, so the much larger CUDA build follows."
endif
	touch $@

comma := ,
