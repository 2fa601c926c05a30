PYTHON ?= python3
BIN := .venv/bin
PARALLEL := OMP_NUM_THREADS=1 PYTEST_ADDOPTS="-n auto --maxprocesses 4"

.PHONY: run test test-oldest lint

run: .venv/.run-ready
	$(BIN)/robust-cusp attack --eps 0.01:0.3

test: lint
	$(PARALLEL) $(BIN)/pytest

test-oldest: | $(BIN)/python
	$(BIN)/python -m pip install uv
	$(BIN)/uv venv --clear --python $(BIN)/python .venv/oldest
	$(BIN)/uv pip install --python .venv/oldest --resolution lowest-direct --editable ".[autoattack,hf,onnx,timm]" \
		"onnxscript>=0.6" "pytest>=8" "pytest-xdist>=3.5"
	$(BIN)/uv pip install --python .venv/oldest --no-deps "torchattacks>=3.5.1"
	$(PARALLEL) .venv/oldest/bin/pytest

lint: .venv/.test-ready
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/.run-ready: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --editable .
	touch $@

# torchattacks pins an old requests that it does not need for attacks and that breaks timm's downloads.
# ART writes its settings when it is first imported, and fails if two test processes do that at once.
.venv/.test-ready: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --editable ".[dev]"
	$(BIN)/python -m pip install --no-deps "torchattacks>=3.5.1"
	$(BIN)/python -c "import art"
	touch $@ .venv/.run-ready
