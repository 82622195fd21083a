# Each target makes the virtual environment that it needs.

ifndef PYTHON
PYTHON := $(shell for name in python3 python3.13 python3.12 python3.11 python3.14; do \
	$$name -c 'import sys; sys.exit(sys.version_info < (3, 11))' 2>/dev/null && echo $$name && break; done)
endif

# cuda13, cuda12, or empty where there is no NVIDIA driver. CUDA 13 needs driver 580 and a Turing GPU or later.
CUDA ?= $(shell nvidia-smi --query-gpu=driver_version,compute_cap --format=csv,noheader 2>/dev/null | \
	awk -F, 'NR == 1 && $$1 + 0 > 0 { print ($$1 + 0 >= 580 && $$2 + 0 >= 7.5 ? "cuda13" : "cuda12") }')
EXTRA := $(or $(CUDA),server)
BUF ?= npx --yes @bufbuild/buf@1.76.0

.PHONY: demo test test-all test-install test-deploy test-release lint stubs clean

demo: .venv-demo/$(EXTRA).stamp
	@.venv-demo/bin/python examples/gaussian_process.py

test: .venv/$(EXTRA).stamp
	.venv/bin/python -m pytest -q -n 2 -m 'not slow and not install and not deploy'

# What `make test` runs, and the slow tests too.
test-all: .venv/$(EXTRA).stamp
	.venv/bin/python -m pytest -q -n 2

# Installs the package into new environments, so it needs a package index.
test-install: .venv/$(EXTRA).stamp
	.venv/bin/python -m pytest -q -n 2 -m install

# Needs the programs that scripts/install-deploy-tools installs, and fails without them.
test-deploy: .venv/$(EXTRA).stamp
	.venv/bin/python -m pytest -q -n 2 -m deploy tests/deploy tests/production

# The last release's client against this server, and `buf breaking`. Needs git history, a package index, and Node.js or BUF=buf.
test-release: .venv/$(EXTRA).stamp
	PYTHON=.venv/bin/python BUF='$(BUF)' scripts/check-release

# Also needs Node.js, or BUF=buf.
lint: .venv/$(EXTRA).stamp
	.venv/bin/ruff check .
	.venv/bin/ruff format --check .
	.venv/bin/mypy
	.venv/bin/lint-imports
	$(BUF) lint
	PYTHON=$(PYTHON) scripts/generate-stubs --check

stubs:
	PYTHON=$(PYTHON) scripts/generate-stubs

clean:
	rm -rf .venv .venv-demo .venv-stubs .tools build dist

.venv-demo/$(EXTRA).stamp: GROUP_FLAGS = --group demo
.venv/$(EXTRA).stamp: GROUP_FLAGS = --group test --group lint $(if $(CUDA),,--group cuda-offline)

%/$(EXTRA).stamp: pyproject.toml
	$(if $(PYTHON),,$(error gradwire needs Python 3.11 or later; name yours with PYTHON=...))
	@echo "Installing gradwire[$(EXTRA)] into $* ..."
	@$(PYTHON) -m venv $(if $(wildcard $@),,--clear) $*
	@$*/bin/python -m pip install --quiet 'pip>=25.1'
	@$*/bin/python -m pip install --quiet --editable '.[$(EXTRA)]' $(GROUP_FLAGS)
	@touch $@
