PYTHON ?= python3
BIN := .venv/bin
PIP := $(BIN)/pip install --quiet --constraint constraints.txt
# Where Python may not write bytecode, each of the tests' processes would compile the package.
PYTEST := $(BIN)/python -m compileall -q asyncrl && $(BIN)/pytest --numprocesses 2 --dist worksteal
SUDO := $(if $(filter 0,$(shell id -u)),,sudo)

.PHONY: install demo test test-slow test-cluster test-moolib test-long test-gpu lint docs bench bench-gpu scores osmesa slurm moolib chromium

install: .venv/.tools

# The demo needs none of the optional envs, which are over a gigabyte.
.venv/.core: pyproject.toml setup.py constraints.txt
	$(PYTHON) -m venv .venv
	$(PIP) torch
	$(PIP) --editable .
	touch $@

.venv/.tools: .venv/.core
	$(PIP) --editable '.[dev]'
	touch $@

demo: .venv/.core
	run=runs/demo-$$(date +%Y%m%d-%H%M%S) && \
	$(BIN)/asyncrl train algo=ppo env=cartpole run.dir=$$run && \
	$(BIN)/asyncrl eval $$run --episodes 20

test: install osmesa chromium
	$(PYTEST)

test-slow: install osmesa chromium .venv/sources/stable_baselines3-2.9.0.tar.gz
	$(PYTEST) -m slow

# The tests make a git repository of it.
.venv/sources/stable_baselines3-2.9.0.tar.gz: | .venv/.tools
	$(BIN)/pip download --quiet --no-deps --no-binary :all: --no-build-isolation \
		--dest $(@D) stable-baselines3==2.9.0

test-cluster: install slurm
	$(SUDO) scripts/local_slurm $(BIN)/pytest -m cluster -p no:cacheprovider

test-moolib: install slurm moolib
	$(SUDO) scripts/local_slurm $(BIN)/pytest -m moolib -p no:cacheprovider

moolib: install
	command -v cmake >/dev/null && command -v g++ >/dev/null || \
	($(SUDO) apt-get update -qq && $(SUDO) apt-get install -y -qq --no-install-recommends cmake g++)
	scripts/install_moolib $(BIN)/python

slurm:
	test -x /usr/sbin/slurmctld -a -x /usr/sbin/munged -a -x /sbin/ip || ($(SUDO) apt-get update -qq && \
	$(SUDO) apt-get install -y -qq --no-install-recommends slurm-wlm munge iproute2)

test-long: install osmesa
	$(BIN)/pytest -m long

test-gpu: install
	$(BIN)/pytest -m gpu

# With no screen, MuJoCo draws through this library. The tests of pixels and videos need it.
osmesa:
	/sbin/ldconfig -p | grep -q libOSMesa || \
	($(SUDO) apt-get update -qq && $(SUDO) apt-get install -y -qq libosmesa6)

# The tests of the registry's pages drive a real browser.
chromium:
	command -v chromium >/dev/null || \
	($(SUDO) apt-get update -qq && $(SUDO) apt-get install -y -qq --no-install-recommends chromium)

docs: install
	$(BIN)/mkdocs build --strict

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: install moolib
	$(BIN)/python scripts/bench/run.py

scores: install
	$(BIN)/python scripts/bench/scores.py claims

bench-gpu: install
	$(BIN)/python scripts/bench/run.py gpu-sac gpu-pong
