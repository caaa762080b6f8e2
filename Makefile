# `make test PYTHON=/path/to/python` uses that environment as it is. Otherwise .venv is built from .pins.txt.
ifeq ($(origin PYTHON),command line)
READY :=
else
PYTHON := .venv/bin/python
READY := .venv/.ready
endif

.PHONY: setup demo lint test test-all bench bench-systems bench-reliability scores

setup: $(READY)

.venv/.ready: pyproject.toml .pins.txt
	python3 -m venv .venv
	$(PYTHON) -m pip install --quiet --constraint .pins.txt --editable ".[dev,bench,atari,box2d,mujoco,navigation]"
	touch $@

demo: $(READY)
	$(PYTHON) -m toolkit train ppo --env CartPole-v1

lint: $(READY)
	$(PYTHON) -m ruff check .
	$(PYTHON) -m ruff format --check .
	$(PYTHON) -m mypy
	$(PYTHON) tests/import_direction.py

test: lint
	$(PYTHON) -m pytest -n 2 -m "not slow"

test-all: lint
	$(PYTHON) -m pytest -n 2

bench: $(READY)
	$(PYTHON) -m tests.bench.speed $(ARGS)

bench-systems: $(READY)
	$(PYTHON) -m tests.bench.systems $(ARGS)

bench-reliability: $(READY)
	$(PYTHON) -m tests.bench.reliability $(ARGS)

scores: $(READY)
	$(PYTHON) -m tests.bench.scores $(ARGS)
