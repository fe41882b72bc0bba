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

HAS_CUDA = $(BIN)/python -c "import sys, torch; sys.exit(not torch.cuda.is_available())"

test-gpu: install
	$(BIN)/pytest -m gpu tests/test_devices.py
	@if $(HAS_CUDA); then $(BIN)/python -m benchmarks --device cuda $(ARGS); \
	else echo "Skipped the benchmark: torch sees no CUDA device."; fi
