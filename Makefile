PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/python -m pip install --quiet --disable-pip-version-check

.PHONY: demo aerial test test-slow test-newest lint bench

demo: .venv/installed
	$(BIN)/iaf-jax simulate --seed=20 --output=runs/demo-survey/scan.laz --overwrite
	$(BIN)/iaf-jax predict --model=aerial --output=runs/demo-survey/labelled.laz --picture runs/demo-survey/scan.laz
	$(BIN)/iaf-jax --config=demo --workdir=runs/demo
	$(BIN)/iaf-jax predict --workdir=runs/demo --output=runs/demo/labelled.ply --picture runs/demo-rooms/val/room_0.ply

# Rebuilds the shipped aerial model from its seed. It resumes if it is stopped.
aerial: .venv/installed
	$(BIN)/iaf-jax --config=aerial --workdir=runs/aerial
	$(BIN)/iaf-jax --config=aerial_wide --config.train.init_from=runs/aerial --workdir=runs/aerial-wide
	$(BIN)/python -c 'from iaf_jax.storage.weights import ship; ship("runs/aerial-wide", "aerial", odds={14: 0.03})'

test: lint
	$(BIN)/pytest -q -n 2 --dist loadfile -m "not slow"

test-slow: .venv/installed-dev
	$(BIN)/pytest -q -n 2 --dist loadfile -m slow

# The kernels' tests on the newest JAX, which needs a newer Python than the oldest that we support.
NEWER_PYTHON ?= python3.12
test-newest:
	test -d .venv-newest || $(NEWER_PYTHON) -m venv .venv-newest
	.venv-newest/bin/python -m pip install --quiet --disable-pip-version-check --upgrade -e . jax pytest pytest-xdist
	.venv-newest/bin/pytest -q -n 2 -m "not slow" tests/test_kernels.py tests/test_ops.py

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

# Installs the peers in an environment of their own, unless PEERS names another Python or is empty.
PEERS ?= .venv-peers/bin/python
bench: .venv/installed-dev $(if $(filter .venv-peers/%,$(PEERS)),.venv-peers/installed)
	$(BIN)/python -m benchmarks $(if $(PEERS),--peers=$(PEERS)) $(FLAGS)

.venv-peers/installed: pyproject.toml
	$(PYTHON) -m venv .venv-peers
	.venv-peers/bin/python -m pip install --quiet --disable-pip-version-check -e '.[peers]'
	touch $@

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/installed: pyproject.toml | $(BIN)/python
	$(INSTALL) -e .
	touch $@

.venv/installed-dev: pyproject.toml requirements.txt | $(BIN)/python
	$(INSTALL) -r requirements.txt
	touch .venv/installed $@
