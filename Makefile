PYTHON ?= python3
BIN := .venv/bin
PIP := $(BIN)/pip install --quiet --constraint constraints.txt
# Where Python may not write bytecode, each of the tests' processes would compile the package.
PYTEST := $(BIN)/python -m compileall -q asyncrl && $(BIN)/pytest --numprocesses 2 --dist worksteal
SITE := 'import site; print(site.getsitepackages()[0])'
SUDO := $(if $(filter 0,$(shell id -u)),,sudo)

.PHONY: install demo test test-slow test-cluster test-moolib test-long test-gpu test-oldest test-lowering lint docs bench bench-gpu wheels scores osmesa slurm moolib chromium nginx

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

test: install osmesa chromium nginx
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

# The soak makes network namespaces, with the iproute2 that `slurm` installs.
test-long: install osmesa slurm
	$(SUDO) $(BIN)/pytest -m long -p no:cacheprovider

# CUDA builds of the oldest torch that asyncrl claims and of the newest, at 6 GB each. All other
# packages are those of .venv.
TORCH_oldest := 'torch==2.11.*'
TORCH_newest := --upgrade torch
.PRECIOUS: .venv/torch-%/.installed
.venv/torch-%/.installed: | .venv/.tools
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/pip install --quiet $(TORCH_$*)
	echo "import site; site.addsitedir('$$($(BIN)/python -c $(SITE))')" \
		>"$$($(@D)/bin/python -c $(SITE))/shared.pth"
	touch $@

test-oldest: install .venv/torch-oldest/.installed
	.venv/torch-oldest/bin/python -m pytest --numprocesses 2 --dist worksteal -m oldest

test-lowering: install .venv/torch-oldest/.installed .venv/torch-newest/.installed
	.venv/torch-oldest/bin/python -m pytest --numprocesses 2 --dist worksteal -m lowering
	.venv/torch-newest/bin/python -m pytest --numprocesses 2 --dist worksteal -m lowering

# With no screen, MuJoCo draws through this library. The tests of pixels and videos need it.
osmesa:
	/sbin/ldconfig -p | grep -q libOSMesa || \
	($(SUDO) apt-get update -qq && $(SUDO) apt-get install -y -qq libosmesa6)

# The tests of the registry's pages drive a real browser.
chromium:
	command -v chromium >/dev/null || \
	($(SUDO) apt-get update -qq && $(SUDO) apt-get install -y -qq --no-install-recommends chromium)

# The tests of the registry behind a proxy start an nginx of their own, on loopback.
nginx:
	test -x /usr/sbin/nginx -a -x /usr/bin/openssl || ($(SUDO) apt-get update -qq && \
	$(SUDO) apt-get install -y -qq --no-install-recommends nginx-light openssl && \
	$(SUDO) service nginx stop && $(SUDO) update-rc.d nginx disable)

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

# For an offline machine that has torch. HAS may name a file with its `pip freeze`.
WHEELS_PYTHON ?= 3.12
WHEELS_ARCH ?= x86_64

wheels: .venv/.core
	$(BIN)/python scripts/gpu/wheels.py .wheels --python $(WHEELS_PYTHON) --arch $(WHEELS_ARCH) \
		$(if $(HAS),--has "$(HAS)")

# With installing and stopping, this many seconds keep each command within eight minutes.
GPU_SECONDS ?= 440
RESULTS ?= .bench/gpu
GPU_OPTIONS = --results "$(RESULTS)" --seconds $(GPU_SECONDS) $(ARGS)

ifeq ($(wildcard .wheels),)
test-gpu: install
bench-gpu: .bench/wheels/requirements.txt
TEST_PYTHON = $(BIN)/python
BENCH_PYTHON = $(BIN)/python scripts/gpu/offline.py .bench/wheels
else
TEST_PYTHON = $(PYTHON) scripts/gpu/offline.py .wheels
BENCH_PYTHON = $(TEST_PYTHON)
endif

test-gpu:
	$(TEST_PYTHON) scripts/gpu/run_tests.py $(GPU_OPTIONS)

bench-gpu:
	$(BENCH_PYTHON) scripts/bench/gpu.py $(if $(LEANRL),--leanrl "$(LEANRL)") $(GPU_OPTIONS)

# The peers' packages, which stay out of .venv.
.bench/wheels/requirements.txt: .venv/.tools scripts/bench/pins/leanrl.txt scripts/bench/pins/sbx.txt
	mkdir -p $(@D) && $(BIN)/pip list --format freeze >.bench/has.txt
	$(BIN)/python scripts/gpu/wheels.py $(@D) --has .bench/has.txt --arch $$(uname -m) \
		--python $$($(BIN)/python -c 'import sysconfig; print(sysconfig.get_python_version())')
