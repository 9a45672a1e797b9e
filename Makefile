PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/python -m pip install --quiet --disable-pip-version-check

.PHONY: demo test test-slow lint bench

demo: .venv/installed
	$(BIN)/iaf-jax --config=demo --workdir=runs/demo
	$(BIN)/iaf-jax predict --workdir=runs/demo --output=runs/demo/labelled.ply --picture runs/demo-rooms/val/room_0.ply

test: lint
	$(BIN)/pytest -q -n 2 --dist loadfile -m "not slow"

test-slow: .venv/installed-dev
	$(BIN)/pytest -q -n 2 --dist loadfile -m slow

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
