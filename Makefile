# `make test PYTHON=/path/to/python` uses that environment as it is. Otherwise .venv is built from .pins.txt.
ifeq ($(origin PYTHON),command line)
READY :=
FULL :=
else
PYTHON := .venv/bin/python
READY := .venv/.ready
FULL := .venv/.full
endif

INSTALL := $(PYTHON) -m pip install --quiet --constraint .pins.txt --editable
D3RLPY := d3rlpy==2.8.1 gym gym-notices structlog colorama dataclasses-json marshmallow==3.26.1 typing-inspect scikit-learn joblib threadpoolctl

.PHONY: setup demo pages docs lint test test-all bench bench-defaults bench-systems bench-reliability bench-gpu bench-navigation bench-rooms bench-population bench-search bench-limits bench-logs bench-games scores

setup: $(READY)

.venv/.ready: pyproject.toml .pins.txt
	python3 -m venv .venv
	$(INSTALL) ".[dev,atari,box2d,mujoco,navigation,open-spiel,parquet,pettingzoo,export,video,search,tensorboard]"
	touch $@

# Another 2 GB, which only the slow tests, the site and the benchmarks need.
.venv/.full: .venv/.ready
	$(INSTALL) ".[docs,bench,wandb,mlflow,envpool,ray,minari,minatar,vmas]"
	touch $@

demo: $(READY)
	$(PYTHON) -m toolkit train ppo --env CartPole-v1

pages: $(READY)
	$(PYTHON) -m tests.generated_pages

docs: $(FULL)
	$(PYTHON) -m zensical build --strict --config-file .mkdocs.yml

lint: $(READY)
	$(PYTHON) -m ruff check .
	$(PYTHON) -m ruff format --check .
	$(PYTHON) -m mypy
	$(PYTHON) tests/import_direction.py

test: lint
	$(PYTHON) -m pytest -n 2 --dist worksteal -m "not slow"

test-all: lint docs
	$(PYTHON) -m pytest -n 2 --dist worksteal

bench: $(FULL)
	$(PYTHON) -m tests.bench.speed $(ARGS)

bench-defaults: $(FULL)
	$(PYTHON) -m tests.bench.defaults $(ARGS)

bench-systems: $(READY)
	$(PYTHON) -m tests.bench.systems $(ARGS)

bench-reliability: $(READY)
	$(PYTHON) -m tests.bench.reliability $(ARGS)

bench-gpu: $(FULL)
	$(PYTHON) -m tests.bench.gpu $(ARGS)

bench-navigation: $(READY)
	$(PYTHON) -m tests.bench.navigation $(ARGS)

bench-rooms: $(READY)
	$(PYTHON) -m tests.bench.rooms $(ARGS)

bench-population: $(READY)
	$(PYTHON) -m tests.bench.population

bench-search: $(READY)
	$(PYTHON) -m tests.bench.searching $(ARGS)

bench-limits: $(READY)
	$(PYTHON) -m tests.bench.limits $(ARGS)

bench-games: $(READY)
	$(PYTHON) -m tests.bench.games $(ARGS)

# d3rlpy pins an older Gymnasium, so it goes in a folder of its own.
bench-logs: $(FULL)
	$(PYTHON) -m pip install --quiet --no-deps --upgrade --target .venv/peers $(D3RLPY)
	PYTHONPATH=.venv/peers $(PYTHON) -m tests.bench.logs $(ARGS)

scores: $(FULL)
	$(PYTHON) -m tests.bench.scores $(ARGS)
