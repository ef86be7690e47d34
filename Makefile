PYTHON ?= python3
# A version, `newest` or `nightly`.
TORCH ?= 2.14.1
VENV ?= .venv
BIN = $(VENV)/bin

TORCH_newest = --upgrade torch
TORCH_nightly = --upgrade --pre torch --index-url https://download.pytorch.org/whl/nightly/cu132
TORCH_TO_INSTALL = $(or $(TORCH_$(TORCH)),torch==$(TORCH))

# The tests start pytest many times, and each start would otherwise rewrite every plugin's asserts.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: repros test test-slow test-unit test-virtual test-gpu lint check-torch test-torch-versions benchmarks sweeps

# On gloo, then on NCCL with virtual GPUs.
repros: $(VENV)/ready
	$(BIN)/pytest --dist-ranks=8 repros/ $(ARGS)
	$(BIN)/pytest --dist-ranks=8 --dist-virtual-gpus repros/ $(ARGS)

test: $(VENV)/ready
	$(BIN)/pytest -n 2 --dist loadfile --no-loadscope-reorder -m "not slow" tests/ $(ARGS)

test-slow: $(VENV)/ready
	$(BIN)/pytest -n 2 --dist loadfile -m slow tests/ $(ARGS)

test-unit: $(VENV)/ready
	$(BIN)/pytest tests/unit $(ARGS)

test-virtual: $(VENV)/ready
	$(BIN)/pytest --dist-virtual-gpus tests/gpu $(ARGS)

# Needs one NVIDIA card and a CUDA build of torch. An explicit nccl fails where it cannot run.
test-gpu: $(VENV)/ready
	$(BIN)/pytest --dist-backend=nccl --dist-share-gpus tests/gpu repros/ $(ARGS)

lint: $(VENV)/ready
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/clang-format --dry-run --Werror $$(find pytest_distrepro tests/cpp -name '*.c' -o -name '*.cpp' -o -name '*.h')
	$(BIN)/mypy
	$(BIN)/lint-imports

# Names the private names and the assumptions that this environment's torch has broken.
check-torch: $(VENV)/ready
	$(BIN)/pytest --tb=short tests/contract tests/integration/virtual/test_virtual_build.py $(ARGS)

# The oldest supported torch, the last with the old NCCL backend by default, and PyPI's newest.
test-torch-versions:
	$(MAKE) test repros TORCH=2.11.0 VENV=.venv-2.11.0
	$(MAKE) test repros TORCH=2.14.1 VENV=.venv-2.14.1
	$(MAKE) --always-make test repros TORCH=newest VENV=.venv-newest

benchmarks: $(VENV)/ready
	for script in benchmarks/[a-z]*.py; do $(BIN)/python $$script || exit; done

# Each takes minutes, and the tests have a sample of most.
sweeps: sweep-operators sweep-jams sweep-stress sweep-architectures sweep-harmlessness sweep-latent_hangs sweep-parity \
	sweep-sanitizers sweep-causal_models sweep-real_sizes

sweep-%: $(VENV)/ready
	$(BIN)/python sweeps/$*.py $(ARGS)

$(VENV)/ready: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet $(TORCH_TO_INSTALL)
	$(BIN)/pip install --quiet $(filter torch==%,$(TORCH_TO_INSTALL)) --editable '.[dev]'
	touch $@
