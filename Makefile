PYTHON ?= python3
BIN := .venv/bin
# One worker more than two cores, because tests of ranks often wait.
PARALLEL ?= -n 3 --dist loadgroup
INSTALLED := .venv/.installed

.PHONY: install smoke-cpu lint test test-long test-cluster test-simulated test-quick test-inception test-gpu chaos habits resumes fuzz
.PHONY: bench bench-gpu bench-counts bench-link bench-peers bench-host bench-growth bench-libraries bench-scale bench-recovery bench-data bench-sharding bench-checks docs format

install: $(INSTALLED)

$(INSTALLED): pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[dev,audio,features,hdf5,heic,mesh,onnx,parquet,s3,tensorboard,video]'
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

# Each of the many ranks would compile the source anew where Python may not write bytecode.
COMPILE := $(BIN)/python -m compileall -q anyrank common launch trainers
test: lint
	$(COMPILE)
	$(BIN)/pytest $(PARALLEL) -m 'not cluster and not long'

test-long: install
	$(COMPILE)
	$(BIN)/pytest $(PARALLEL) -m 'long and not cluster'

test-cluster: install
	$(COMPILE)
	$(BIN)/pytest $(PARALLEL) -m cluster

ON_CARDS := $(BIN)/python -m tests.simulated_cuda
# Besides those that are marked `cards`.
ALSO_ON_CARDS := tests/gpu tests/ranks/test_takeover.py tests/ranks/test_sharding.py \
	tests/ranks/test_spot_checks.py tests/ranks/test_own_loop.py tests/step/test_overlap.py \
	tests/test_examples.py
# tests/gpu has the same.
ALSO_ON_CARDS += --deselect tests/ranks/test_sharding.py::test_flow_matching_has_the_bits_of_an_undisturbed_run
test-simulated: install
	$(COMPILE)
	$(ON_CARDS) $(BIN)/pytest $(PARALLEL) \
		$(or $(TESTS),$(ALSO_ON_CARDS) $(shell grep -rl --include='test_*.py' 'mark.cards' tests))

test-quick: PARALLEL = -n 2
test-quick: lint
	$(BIN)/pytest $(PARALLEL) -m 'not ranks and not slow and not long'

# torchvision does not work beside the torch of .venv, so Inception gets an environment of its own.
.venv-inception/.installed: pyproject.toml
	$(PYTHON) -m venv .venv-inception
	.venv-inception/bin/pip install --quiet torch==2.14.1 torchvision==0.29.1 \
		torch-fidelity==0.4.0 pytest --editable '.[fid]'
	touch $@

test-inception: .venv-inception/.installed
	.venv-inception/bin/python -m pytest tests/inception

# Installs nothing: a GPU node often has its own torch and no network.
GPU_PYTHON ?= $(if $(VIRTUAL_ENV)$(CONDA_PREFIX),python,$(firstword $(wildcard $(BIN)/python) $(PYTHON)))
test-gpu:
	$(GPU_PYTHON) -m pytest tests/gpu $(TESTS)

bench-gpu:
	$(GPU_PYTHON) -m benchmarks.speed --published --device cuda --out runs/bench-gpu $(BENCH)

FAULTS ?= 500
MORE ?= 100
SEED ?= 0
chaos: install
	$(if $(CARDS),SIMULATED_CARDS=$(CARDS) $(ON_CARDS)) $(BIN)/python -m tests.chaos --faults $(FAULTS) --more $(MORE) --seed $(SEED)

PAIRS ?= 100
habits: install
	$(BIN)/python -m tests.habits $(PAIRS) $(SEED)

RESUMES ?= 200
resumes: install
	$(BIN)/python -m tests.resumes $(RESUMES) $(SEED)

SECONDS ?= 120
fuzz: install
	$(BIN)/python -m tests.fuzz $(SECONDS)

bench: install
	$(BIN)/python -m benchmarks.speed $(BENCH)

bench-counts: install
	$(BIN)/python -m benchmarks.counts $(BENCH)

bench-link: install
	$(BIN)/python -m benchmarks.slow_link $(BENCH)

bench-peers: install
	$(BIN)/python -m benchmarks.peers $(BENCH)

bench-host: install
	OMP_NUM_THREADS=1 $(BIN)/python -m benchmarks.small_step
	OMP_NUM_THREADS=1 $(BIN)/torchrun --nproc_per_node=2 -m benchmarks.speed.resident
	OMP_NUM_THREADS=1 $(BIN)/torchrun --nproc_per_node=2 -m benchmarks.speed.resident --deterministic

bench-growth: install
	$(BIN)/python -m benchmarks.speed.growth $(BENCH)

bench-libraries: install
	$(BIN)/python -m benchmarks.peers.libraries $(BENCH)

bench-scale: install
	$(BIN)/python -m benchmarks.scale

bench-recovery: install
	$(BIN)/python -m benchmarks.restart_time
	$(BIN)/python -m benchmarks.kill_a_minute
	OMP_NUM_THREADS=1 $(BIN)/torchrun --nproc_per_node=2 -m benchmarks.vote_cost
	$(BIN)/python -m benchmarks.save_stall
	OMP_NUM_THREADS=1 $(BIN)/torchrun --nproc_per_node=2 -m benchmarks.save_stall

bench-data: install
	$(BIN)/python -m benchmarks.data_memory
	$(BIN)/python -m benchmarks.shards
	$(BIN)/python -m benchmarks.sampler_resume

bench-sharding: install
	$(BIN)/python -m benchmarks.sharding $(BENCH)

bench-checks: install
	OMP_NUM_THREADS=1 $(BIN)/python -m benchmarks.check_cost
	OMP_NUM_THREADS=1 $(BIN)/torchrun --nproc_per_node=2 -m benchmarks.spot_checks

docs: install
	$(BIN)/python docs/generate.py

format: install
	$(BIN)/ruff check --fix-only .
	$(BIN)/ruff format .
