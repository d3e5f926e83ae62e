PYTHON ?= python3
BIN := .venv/bin
PYTEST := $(BIN)/pytest -n 2 --dist loadfile
# The tests import a small part of what is installed, so Python compiles it on first use.
INSTALL := pip install --quiet --no-compile

# The tests start many processes, each of which would compile the source again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test quick lint overlays test-core test-lowest test-tensorflow

demo: .venv-demo/ready
	.venv-demo/bin/python examples/demo/train.py

test: lint .venv/lightning-1.9 .venv/trackers
	tests/install-programs
	$(PYTEST)

quick: .venv/ready
	$(PYTEST) -q --ignore-glob='*_slow.py' --ignore=tests/adapters

lint: .venv/ready
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/mypy tests/typing/usage.py
	$(BIN)/lint-imports

# The tests that need no framework, on the interpreter that PYTHON names.
CORE := .venv-core-$(shell $(PYTHON) -c 'import sys; print(sys.implementation.cache_tag)')
test-core: $(CORE)/ready
	$(CORE)/bin/pytest -q --ignore-glob='*_slow.py' \
		tests/core tests/cli tests/logbook tests/check tests/dry_run

# Tests with these words in their names start an environment of their own, in `make test`.
SKIP_NESTED := not on_jax and not pytorch_lightning
OVERLAYS := $(CURDIR)/.venv

# The newest huggingface_hub declares a pytest plugin, which the one that hides it does not have.
test-lowest test-tensorflow: export PYTEST_ADDOPTS := -p no:huggingface_hub

# The lowest version that each extra admits.
test-lowest: .venv/lowest-frameworks .venv/lowest-accelerate .venv/lowest-libraries
	PYTHONPATH=$(OVERLAYS)/lowest-frameworks $(PYTEST) -k '$(SKIP_NESTED)' \
		tests/adapters tests/runs/test_keras_slow.py
	PYTHONPATH=$(OVERLAYS)/lowest-accelerate $(PYTEST) -k accelerate \
		tests/adapters/test_accelerate.py tests/adapters/test_conformance.py \
		tests/adapters/test_two_ranks.py
	PYTHONPATH=$(OVERLAYS)/lowest-libraries $(PYTEST) --ignore-glob='*_slow.py' tests/runs
	PYTHONPATH=$(OVERLAYS)/lowest-libraries $(BIN)/pytest -k tensorboard tests/sinks \
		--ignore=tests/sinks/test_lightning_slow.py

# The tests that depend on Keras's back end, on TensorFlow, with the newest Keras and the lowest.
KERAS_TESTS := -k keras tests/adapters/test_keras_back_ends.py tests/adapters/test_conformance.py \
	tests/runs/test_keras_slow.py
test-tensorflow: export KERAS_BACKEND := tensorflow
test-tensorflow: .venv/tensorflow .venv/lowest-frameworks
	PYTHONPATH=$(OVERLAYS)/tensorflow $(PYTEST) $(KERAS_TESTS) tests/dry_run/test_keras_slow.py
	PYTHONPATH=$(OVERLAYS)/tensorflow:$(OVERLAYS)/lowest-frameworks $(PYTEST) $(KERAS_TESTS)

# An overlay is a folder of packages that hide those of .venv when it is on PYTHONPATH, so that
# torch is installed only once.
overlays: $(patsubst .ci/%.txt,.venv/%,$(wildcard .ci/*.txt))
DEPENDENCIES := --no-deps
.venv/trackers: DEPENDENCIES :=
.venv/%: .ci/%.txt | .venv/ready
	rm -rf $@
	$(BIN)/python -m $(INSTALL) $(DEPENDENCIES) --target $@ --requirement $<

.venv/ready: GROUP := dev
.venv-demo/ready: GROUP := demo
$(CORE)/ready: GROUP := core-test
%/ready: pyproject.toml
	$(PYTHON) -m venv $*
	$*/bin/python -m pip install --quiet 'pip>=25.1'
	$*/bin/python -m $(INSTALL) --editable . --group $(GROUP)
	touch $@
