PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/.installed

.PHONY: install demo test test-long test-gpu lint surface bench

install: $(INSTALLED)

$(INSTALLED): pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --constraint constraints.txt --editable ".[dev]"
	touch $@

demo: install
	$(BIN)/kleash demo

test: install
	$(BIN)/pytest --numprocesses auto --maxprocesses 4 --dist worksteal

test-long: install
	$(BIN)/pytest -m long -rP --show-capture=stdout

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

surface: install
	cd tests && ../$(BIN)/python -m compatibility.surface

bench: install
	$(BIN)/python -m benchmarks $(ARGS)

# A GPU machine often has the packages and no network, so this installs only where there is no torch at all.
HAS_TORCH = $(PYTHON) -c "import importlib.util, sys; sys.exit(not importlib.util.find_spec('torch'))"

test-gpu:
	@test -e $(INSTALLED) || $(HAS_TORCH) || $(MAKE) install
	@python=$(PYTHON); test ! -e $(INSTALLED) || python=$(BIN)/python; $$python -m benchmarks.gpu $(ARGS)
