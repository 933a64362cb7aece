PYTHON ?= python3
MODEL ?=
# Where the tests import tvm_qwen from: `checkout`, or a `wheel` built from it.
FROM ?= checkout

VENV_checkout := .venv
VENV_wheel := build/wheel-venv
VENV := $(VENV_$(FROM))
BIN := $(VENV)/bin
TORCH_VENV := build/torch-venv

.PHONY: demo test test-tools lint bench tuning-logs setup install-checkout install-wheel lock torch-venv test-data
.DELETE_ON_ERROR:

demo: setup
	$(BIN)/python -m tvm_qwen.cli.demo $(if $(MODEL),"$$MODEL")

# The system's packages are installed while the linters run.
test: setup
	@$(MAKE) --jobs 2 --no-print-directory --assume-old install-$(FROM) lint test-tools
	$(BIN)/pytest --numprocesses auto --dist worksteal

test-tools:
	@scripts/require.sh llvm-mca >/dev/null
	@scripts/require.sh verilator
	@scripts/require.sh qemu-user >/dev/null

lint: install-$(FROM)
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

# BENCH="generating modes --models DIR" picks sections, and says where the seeded models are kept.
bench: setup
	@scripts/require.sh verilator
	$(BIN)/python benchmarks/run.py $(BENCH)

# Resumes from build/tuning/; remove that to measure everything anew.
tuning-logs: setup
	$(BIN)/python benchmarks/retune.py $(RETUNE)

setup: install-$(FROM)
	@scripts/require.sh qemu

install-checkout: .venv/.editable

install-wheel: $(VENV_wheel)/.locked
	rm -rf build/lib build/wheel
	$(BIN)/python -m pip wheel --quiet --no-deps --wheel-dir build/wheel .
	$(BIN)/python -m pip install --quiet --no-deps --force-reinstall build/wheel/*.whl
	$(BIN)/python -m pip check

.venv/.editable: .venv/.locked pyproject.toml
	.venv/bin/python -m pip install --quiet --no-deps --editable .
	@touch $@

.venv/.locked $(VENV_wheel)/.locked: requirements.lock
	@scripts/require.sh venv $(PYTHON)
	test -x $(@D)/bin/pip || $(PYTHON) -m venv $(@D)
	$(@D)/bin/python -m pip install --no-deps --requirement $<
	@touch $@

# Keeps the pins that still fit; `make lock UPGRADE=--upgrade` takes the newest.
lock: .venv/.locked
	.venv/bin/uv pip compile pyproject.toml --quiet --all-extras --universal --python-version 3.11 \
		--custom-compile-command "make lock" --output-file requirements.lock $(UPGRADE)

# torch and transformers make the seeded models and their expected outputs, and nothing else.
torch-venv: $(TORCH_VENV)/.locked

$(TORCH_VENV)/.locked: scripts/requirements.txt
	@scripts/require.sh venv $(PYTHON)
	test -x $(@D)/bin/pip || $(PYTHON) -m venv $(@D)
	$(@D)/bin/python -m pip install --requirement $<
	@touch $@

test-data: torch-venv
	$(TORCH_VENV)/bin/python scripts/make_test_exports.py
	$(TORCH_VENV)/bin/python scripts/make_test_checkpoints.py
	$(TORCH_VENV)/bin/python scripts/make_test_embeddings.py
	$(TORCH_VENV)/bin/python scripts/make_sampling_cases.py
