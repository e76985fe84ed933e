# Every target installs what it needs into .venv. Choose the interpreter with `make PYTHON=python3.12 ...`.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

.DEFAULT_GOAL := help
.NOTPARALLEL:  # two pips must not share an environment
.PHONY: help demo test lint fuzz bench notebooks clean

help: ## list these targets
	@awk -F ':.*## ' '/^[a-z]+:.*## / { printf "make %-10s %s\n", $$1, $$2 }' Makefile

demo: $(VENV)/.runtime ## run a small model that needs no download
	@$(BIN)/python examples/demo.py

test: $(VENV)/.with-dev ## run the tests on all cores; ARGS goes to pytest
	$(BIN)/pytest -n auto --dist worksteal $(ARGS)

lint: $(VENV)/.with-dev ## check style, format and types
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy

ROUNDS ?= 100
SEED ?= $(shell date +%s)
fuzz: $(VENV)/.with-dev ## compare 100,000 fresh cases with ONNX Runtime; ROUNDS=5 compares 5,000
	$(BIN)/pytest -q -n auto --dist worksteal tests/differential tests/kernels tests/test_backend.py --hypothesis-profile=long \
		--rounds=$(ROUNDS) --seed=$(SEED) $(ARGS)
	$(BIN)/pytest -q -n auto --dist worksteal --as-users --ignore tests/differential --ignore tests/test_backend.py

bench: $(VENV)/.with-bench ## time real models beside ONNX Runtime; downloads them
	$(BIN)/python -m benchmarks $(ARGS)

NOTEBOOKS ?= $(sort $(wildcard notebooks/*.ipynb))
# Two notebooks take their models from the benchmarks, which export them with PyTorch.
EXPORTERS := $(if $(filter %_text_generation.ipynb %_looking_inside.ipynb,$(NOTEBOOKS)),$(VENV)/.with-bench)
notebooks: $(EXPORTERS) $(VENV)/.with-notebooks ## execute the notebooks; three download models; ARGS=--inplace saves them
	$(BIN)/jupyter-execute $(ARGS) $(NOTEBOOKS)

clean: ## remove the environment and all that was built
	rm -rf $(VENV) build dist *.egg-info

# A stamp, since an interrupted `venv` leaves a Python without pip.
$(VENV)/.created:
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("onnx2jax needs Python 3.11 or later: try make PYTHON=python3.11")'
	$(PYTHON) -m venv $(VENV)
	@touch $@

INSTALL := $(BIN)/python -m pip install --quiet --disable-pip-version-check --editable

$(VENV)/.runtime: pyproject.toml | $(VENV)/.created
	$(INSTALL) .
	@touch $@

$(VENV)/.with-%: pyproject.toml | $(VENV)/.created
	$(INSTALL) '.[$*]'
	@touch $@ $(VENV)/.runtime
