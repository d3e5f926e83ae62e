PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test quick lint test-core

demo: .venv-demo/ready
	.venv-demo/bin/python examples/demo/train.py

test: lint .venv/lightning-1.9
	tests/install-programs
	$(BIN)/pytest -n 2 --dist loadfile

quick: .venv/ready
	$(BIN)/pytest -q --ignore-glob='*_slow.py' --ignore=tests/adapters

lint: .venv/ready
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/mypy tests/typing/usage.py
	$(BIN)/lint-imports

# The tests that need no framework, on the interpreter that PYTHON names.
CORE := .venv-core-$(shell $(PYTHON) -c 'import sys; print(sys.implementation.cache_tag)')
test-core: $(CORE)/ready
	$(CORE)/bin/pytest -q --ignore-glob='*_slow.py' tests/core tests/cli tests/logbook tests/check

# The oldest Lightning that the adapter serves. Its tests put this folder on PYTHONPATH.
.venv/lightning-1.9: | .venv/ready
	$(BIN)/python -m pip install --quiet --no-deps --target $@ pytorch-lightning==1.9.5 'setuptools<81'

.venv/ready: GROUP := dev
.venv-demo/ready: GROUP := demo
$(CORE)/ready: GROUP := core-test
%/ready: pyproject.toml
	$(PYTHON) -m venv $*
	$*/bin/python -m pip install --quiet 'pip>=25.1'
	$*/bin/python -m pip install --quiet --editable . --group $(GROUP)
	touch $@
