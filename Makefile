# The demo's DeepSpeed 0.18 does not import on Python 3.14, so an older one is taken where there is one.
SUITS := -c 'import sys; sys.exit(not (3, 10) <= sys.version_info < (3, 14))'
PYTHON ?= $(firstword $(foreach one,3 3.13 3.12 3.11 3.10,$(shell python$(one) $(SUITS) 2>/dev/null && echo python$(one))) python3)
BIN := .venv/bin
unexport PYTHONDONTWRITEBYTECODE # the tests start the runner hundreds of times
ARGS ?= +sweep=hpz baseline.deepspeed=0.18.2 candidate.deepspeed=0.18.3

.PHONY: run test test-slow test-slurm test-k8s test-browser test-gpu test-long test-regressions test-hunts test-chaos
.PHONY: bench bench-timing bench-faults bench-healthy bench-models bench-fair-sample chromium labs lint test-clusters
.PHONY: bench-locating gpu-bundle bench-probe-memory bench-own-job bench-logs bench-gpu-logs test-quick test-smoke test-all

run: .venv/installed
	$(BIN)/python -m runner $(ARGS)

# No training, and no stack to build.
test-quick: .venv/installed-dev
	$(BIN)/python -m pytest --numprocesses=logical tests/unit

test: test-quick
	$(BIN)/python -m pytest --ignore=tests/unit -m "not slow and not long and not cluster and not browser and not gpu"

# One short real run on each of Slurm, Kubernetes and the browser.
test-smoke: .venv/installed-dev labs chromium
	$(BIN)/python -m pytest -m smoke

# Every test that needs no GPU.
test-all: lint test test-slow test-clusters test-browser test-long

test-slow: .venv/installed-dev
	$(BIN)/python -m pytest -m "slow and not long"

test-slurm: .venv/installed-dev
	slurm/lab.sh install
	docker/lab.sh install
	$(BIN)/python -m pytest -m "cluster and not k8s and not long"

test-k8s: .venv/installed-dev
	docker/lab.sh install
	k8s/lab.sh install
	$(BIN)/python -m pytest -m "k8s and not long"

# Both of the above, sharing their images.
test-clusters: .venv/installed-dev labs
	$(BIN)/python -m pytest -m "cluster and not long"

test-long: .venv/installed-dev labs
	$(BIN)/python -m pytest -m long

labs:
	slurm/lab.sh install
	docker/lab.sh install
	k8s/lab.sh install

test-browser: .venv/installed-dev chromium
	$(BIN)/python -m pytest -m browser

chromium:
	command -v chromium || { apt-get update -qq && apt-get install -qq --yes --no-install-recommends chromium fonts-dejavu-core >/dev/null; }

# PART is one file of tests/gpu, such as races. With BUNDLE, a folder that gpu-bundle made, it needs no network.
GPU_TESTS = tests/gpu/$(if $(PART),test_$(PART).py)
ifdef BUNDLE
test-gpu:
	GPU_TEST_BUNDLE="$(abspath $(BUNDLE))" $(PYTHON) "$(BUNDLE)" python -m pytest $(GPU_TESTS)
else
test-gpu: .venv/installed-dev
	$(BIN)/python -m pytest $(GPU_TESTS)
endif

# FOR has the options of `bundle` that describe the machine with the GPU.
gpu-bundle: .venv/installed
	$(BIN)/python -m runner bundle "$(or $(BUNDLE),gpu-bundle)" $(FOR) --with pytest \
		candidate.deepspeed=0.18.2,0.18.3 candidate.injected-faults=benchmarks/injected-faults >/dev/null

test-regressions: .venv/installed
	$(BIN)/python -m benchmarks.regressions $(FAULTS)

test-hunts: .venv/installed
	$(BIN)/python -m benchmarks.hunts $(HUNTS)

bench: .venv/installed
	$(BIN)/python -m benchmarks.speed $(PARTS)

bench-timing: .venv/installed
	$(BIN)/python -m benchmarks.timing $(KINDS)

test-chaos: .venv/installed
	$(BIN)/python -m benchmarks.chaos $(CHAOS)

bench-faults: .venv/installed
	$(BIN)/python -m benchmarks.faults

bench-locating: .venv/installed
	$(BIN)/python -m benchmarks.locating
bench-healthy: .venv/installed
	$(BIN)/python -m benchmarks.healthy

bench-models: .venv/installed
	$(BIN)/python -m benchmarks.models $(TASKS)

bench-fair-sample: .venv/installed
	$(BIN)/python -m benchmarks.fair_sample

bench-own-job: .venv/installed
	$(BIN)/python -m benchmarks.own_job $(PARTS)

bench-probe-memory: .venv/installed
	$(BIN)/python -m benchmarks.probe_memory

bench-logs: .venv/installed
	$(BIN)/python -m benchmarks.tiny_logs
	$(BIN)/python -m benchmarks.log_speed

# MEGATRON is the .git folder of a clone of Megatron-LM, with its history.
bench-gpu-logs: .venv/installed
	$(BIN)/python -m benchmarks.gpu_logs $(MEGATRON)

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

.venv/installed: pyproject.toml
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --quiet --no-compile --editable .
	touch $@

.venv/installed-dev: .venv/installed
	$(BIN)/python -m pip install --quiet --quiet --no-compile --editable ".[dev]"
	touch $@
