PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test lint install

demo: .venv/train.stamp
	$(BIN)/rungwise demo --out out/demo

test: .venv/dev.stamp
	$(BIN)/pytest -n 2 --dist loadfile -q

lint: .venv/dev.stamp
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

install: .venv/train.stamp

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/train.stamp: pyproject.toml constraints.txt | $(BIN)/python
	$(BIN)/pip install -q -c constraints.txt -e ".[train]"
	touch $@

.venv/dev.stamp: pyproject.toml constraints.txt | $(BIN)/python
	$(BIN)/pip install -q -c constraints.txt -e ".[train,dev]"
	touch $@
