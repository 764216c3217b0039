# Every target does its own set-up, in .venv.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
INSTALL := $(BIN)/python -m pip install --quiet --no-compile --constraint constraints.txt
# Python byte-compiles the few modules that are imported, once, in far less time than pip does all.
unexport PYTHONDONTWRITEBYTECODE
NEWER_MODAL := $(VENV)/modal-0.4.2.1
FLOORS := $(VENV)/floors
# The tests' models are small, so a process per core beats threads within one.
PYTEST := -m pytest --numprocesses auto --maxprocesses 4 --dist worksteal

.PHONY: demo test browser test-floors lint format bench

demo: $(VENV)/.demo
	$(BIN)/python examples/quickstart.py

test test-floors: export OMP_NUM_THREADS = 1
# The tests expect a CPU's defaults. `pytest tests/test_cuda.py` uses a real GPU.
test test-floors: export CUDA_VISIBLE_DEVICES =
test: lint $(NEWER_MODAL) browser
	$(BIN)/python $(PYTEST)
	PYTHONPATH=$(abspath $(NEWER_MODAL)) $(BIN)/python $(PYTEST) -m modal

# An installed Chromium or Chrome, or else Playwright's own. Without one, those tests are skipped.
browser: $(VENV)/.test
	@command -v chromium || command -v chromium-browser || command -v google-chrome \
		|| $(BIN)/playwright install --only-shell chromium \
		|| echo "No browser was found or could be installed, so the browser tests are skipped."

# The tests again, with the oldest release of each dependency that setup.cfg allows.
test-floors:
	$(PYTHON) -m venv $(FLOORS)
	sed -n 's/^    \([A-Za-z_-]*\)>=\([0-9.]*\)$$/\1==\2/p' setup.cfg > $(FLOORS)/floors.txt
	$(FLOORS)/bin/pip install --quiet --no-compile -c $(FLOORS)/floors.txt --editable ".[test]"
	$(FLOORS)/bin/python $(PYTEST)

lint: $(VENV)/.test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

format: $(VENV)/.test
	$(BIN)/ruff format .
	$(BIN)/ruff check --fix .

# Scoring and whole rounds, on whatever device is present. It needs no model download.
bench: $(VENV)/.bench
	$(BIN)/python benchmarks/scoring.py
	$(BIN)/python benchmarks/rounds.py
	$(BIN)/python benchmarks/few_shot.py

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.demo $(VENV)/.test $(VENV)/.bench: $(VENV)/.%: setup.cfg constraints.txt | $(BIN)/python
	$(INSTALL) --editable ".[$*]"
	touch $@

# Beside the environment and without its dependencies: it pins a skorch that no longer imports.
$(NEWER_MODAL): | $(BIN)/python
	$(BIN)/python -m pip install --quiet --no-deps --target $@ modAL-python==0.4.2.1
