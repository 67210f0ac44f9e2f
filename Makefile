PYTHON ?= python3
BIN := .venv/bin
PYTEST := OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses 2 --dist loadfile

.PHONY: dashboard lab test test-slow lint

dashboard: .venv/.ready
	$(BIN)/sink-explorer $(ARGS)

lab: .venv/.ready
	$(BIN)/jupyter lab --ServerApp.root_dir=. --LabApp.default_url=/lab/tree/notebooks $(ARGS)

test: .venv/.ready
	$(PYTEST) -m "not slow" $(ARGS)

test-slow: .venv/.ready
	$(PYTEST) -m slow $(ARGS)

lint: .venv/.ready node_modules/.ready
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	node_modules/.bin/biome ci
	node_modules/.bin/tsc

.venv/.ready: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --constraint constraints.txt --editable '.[dev]'
	# The tests read only trl's chat templates, so they need nothing that it depends on.
	$(BIN)/python -m pip install --constraint constraints.txt --no-deps trl
	touch $@

node_modules/.ready: package.json
	npm install --no-package-lock --no-audit --no-fund
	touch $@
