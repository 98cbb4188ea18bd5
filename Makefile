# Each target sets up what it needs, in .venv.
PYTHON ?= python3
VENV ?= .venv
DATA ?= $(NNFF_SHARED)/data
TORCH ?= torch==2.13.0

.PHONY: demo test lint benchmark-gpu

demo: $(VENV)/installed
	$(VENV)/bin/nnff demo

test: $(VENV)/installed
	OMP_NUM_THREADS=1 $(VENV)/bin/pytest --numprocesses 2

lint: $(VENV)/installed
	$(VENV)/bin/ruff check
	$(VENV)/bin/ruff format --check
	$(VENV)/bin/mypy
	$(VENV)/bin/lint-imports

# DATA holds mlearn-si/ and aspirin/, each with train.xyz.gz and test.xyz.gz.
benchmark-gpu: $(VENV)/installed
	$(VENV)/bin/python scripts/benchmark_gpu.py $(DATA)

$(VENV)/installed: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(VENV)/bin/pip install --quiet '$(TORCH)'
	$(VENV)/bin/pip install --quiet --editable '.[dev]'
	touch $@
