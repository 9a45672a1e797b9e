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

# PEERS is the Python of an environment with benchmarks/peers/requirements.txt. SCAN is a labelled room.
bench: .venv/installed-dev
	for name in ops iaf_net backbones memory ipbm files; do \
		$(BIN)/python -m benchmarks.$$name $(if $(PEERS),--peers=$(PEERS)) $(if $(SCAN),--scan=$(SCAN)) || exit 1; \
	done

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/installed: pyproject.toml | $(BIN)/python
	$(INSTALL) -e .
	touch $@

.venv/installed-dev: pyproject.toml requirements.txt | $(BIN)/python
	$(INSTALL) -r requirements.txt
	touch .venv/installed $@
