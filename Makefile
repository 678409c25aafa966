PYTHON ?= python3
BIN := .venv/bin
PIP := $(BIN)/pip install --quiet --constraint constraints.txt

.PHONY: install demo test test-long lint bench

install: .venv/.installed

.venv/.installed: pyproject.toml setup.py constraints.txt
	$(PYTHON) -m venv .venv
	$(PIP) torch
	$(PIP) --editable '.[dev]'
	touch $@

demo: install
	run=runs/demo-$$(date +%Y%m%d-%H%M%S) && \
	$(BIN)/asyncrl train algo=ppo env=cartpole run.dir=$$run && \
	$(BIN)/asyncrl eval $$run --episodes 20

test: install
	$(BIN)/pytest

test-long: install
	$(BIN)/pytest -m long

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: install
	$(BIN)/python scripts/bench/run.py
