PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/.installed

.PHONY: install demo test lint extras bench cluster-test gpu-check

# The first install asks the NVIDIA driver, and .venv then keeps its extra. `make install EXTRA=cuda12` changes it.
INSTALLED_EXTRA := $(firstword $(foreach each,cuda12 cuda13,$(if $(wildcard .venv/lib/*/site-packages/cupy_$(each)x-*),$(each))))
EXTRA := $(or $(INSTALLED_EXTRA),$(shell $(PYTHON) -I engine/tilestream/core/cuda_driver.py))
ifeq ($(filter cuda12 cuda13,$(EXTRA)),)
$(error EXTRA must be cuda12 or cuda13, not '$(EXTRA)')
endif
# The packages of the two extras overwrite each other's files, so a change starts from an empty environment.
ifneq ($(filter-out $(EXTRA),$(INSTALLED_EXTRA)),)
VENV_OPTIONS := --clear
.PHONY: $(INSTALLED)
endif

install: $(INSTALLED)

$(INSTALLED): pyproject.toml
	$(PYTHON) -m venv $(VENV_OPTIONS) .venv
	$(BIN)/python -m pip install --quiet --editable '.[dev,$(EXTRA)]'
	touch $@

demo: $(INSTALLED)
	$(BIN)/tilestream demo

test: $(INSTALLED)
	OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses 2 --dist loadfile

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

extras: $(INSTALLED)
	$(BIN)/uv pip compile --quiet --extra dev --extra cuda12 --python $(BIN)/python pyproject.toml >/dev/null
	$(BIN)/uv pip compile --quiet --extra dev --extra rapids --python $(BIN)/python pyproject.toml >/dev/null

bench: $(INSTALLED)
	$(BIN)/pytest benchmarks

# This needs root, and the programs that docs/install.md lists. Choose a part with ARGS="-k slurm".
cluster-test: $(INSTALLED)
	OMP_NUM_THREADS=1 $(BIN)/pytest --verbose $(wildcard tests/cluster/check_*.py) $(ARGS)

# This installs nothing. It uses .venv if that is installed, and $(PYTHON) otherwise.
gpu-check:
	$(if $(wildcard $(INSTALLED)),$(BIN)/python,$(PYTHON)) -m benchmarks.gpu_check $(ARGS)
