PYTHON ?= python3
TORCH ?= 2.14.1
VENV ?= .venv
BIN = $(VENV)/bin

# The tests start pytest many times, and each start would otherwise rewrite every plugin's asserts.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: repros test test-unit test-virtual test-gpu lint test-torch-versions benchmarks sweeps

# On gloo, then on NCCL with virtual GPUs.
repros: $(VENV)/ready
	$(BIN)/pytest --dist-ranks=8 repros/ $(ARGS)
	$(BIN)/pytest --dist-ranks=8 --dist-virtual-gpus repros/ $(ARGS)

test: $(VENV)/ready
	$(BIN)/pytest -n 2 --dist loadfile --no-loadscope-reorder tests/ $(ARGS)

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
	$(BIN)/clang-format --dry-run --Werror $$(find pytest_distrepro -name '*.c' -o -name '*.cpp' -o -name '*.h')
	$(BIN)/mypy
	$(BIN)/lint-imports

# The oldest and the newest supported torch, each in an environment of its own.
test-torch-versions:
	$(MAKE) test repros TORCH=2.11.0 VENV=.venv-2.11.0
	$(MAKE) test repros TORCH=2.14.1 VENV=.venv-2.14.1

benchmarks: $(VENV)/ready
	for script in benchmarks/[a-z]*.py; do $(BIN)/python $$script || exit; done

# Each takes minutes, and `make test` has a sample of it.
sweeps: sweep-operators sweep-jams sweep-stress sweep-architectures sweep-harmlessness

sweep-%: $(VENV)/ready
	$(BIN)/python sweeps/$*.py $(ARGS)

$(VENV)/ready: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet torch==$(TORCH)
	$(BIN)/pip install --quiet torch==$(TORCH) --editable '.[dev]'
	touch $@
