PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/.installed

.PHONY: install smoke-cpu lint test test-quick chaos bench-recovery format

install: $(INSTALLED)

$(INSTALLED): pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[dev,features,hdf5,heic,tensorboard]'
	touch $@

smoke-cpu: install
	rm -rf runs/smoke-cpu
	OMP_NUM_THREADS=1 $(BIN)/torchrun --nproc_per_node=2 -m trainers.biggan \
		--preset smoke --device cpu --run-dir runs/smoke-cpu
	$(BIN)/anyrank sample runs/smoke-cpu --device cpu --count 20 --out runs/smoke-cpu/generated

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

test: lint
	$(BIN)/pytest

test-quick: lint
	$(BIN)/pytest -m 'not ranks'

FAULTS ?= 100
SEED ?= 0
chaos: install
	$(BIN)/python -m tests.chaos --faults $(FAULTS) --seed $(SEED)

bench-recovery: install
	$(BIN)/python -m benchmarks.restart_time
	$(BIN)/python -m benchmarks.save_stall
	OMP_NUM_THREADS=1 $(BIN)/torchrun --nproc_per_node=2 -m benchmarks.save_stall

format: install
	$(BIN)/ruff check --fix-only .
	$(BIN)/ruff format .
