# Every target sets up what it needs in .venv. The only requirement is Python 3.11 or later.
PYTHON ?= $(shell for p in python3 python3.14 python3.13 python3.12 python3.11; do \
	$$p -c 'import sys; sys.exit(sys.version_info < (3, 11))' 2>/dev/null && echo $$p && break; done)
BIN := .venv/bin
WORKERS ?= 5

.PHONY: setup demo docs lint test test-quick test-extended test-plugins test-cloud bench constraints

setup: .venv/.product

$(BIN)/uv:
	@test -n "$(PYTHON)" || { echo "gpufleet needs Python 3.11 or later. Install it, or set PYTHON." >&2; exit 1; }
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --constraint constraints.txt uv

INSTALL := $(BIN)/uv pip install --quiet --compile-bytecode --python $(BIN)/python --constraint constraints.txt

.venv/.product: pyproject.toml constraints.txt | $(BIN)/uv
	$(INSTALL) --editable .
	@touch $@

.venv/.dev: .venv/.product
	$(INSTALL) --editable '.[all]' --group dev
	@touch $@

# The demo has a home of its own, so that it runs locally whatever fleets you have.
demo: setup
	GPUFLEET_HOME=.venv/demo-home $(BIN)/gpufleet apply --yes --file examples/hello/task.dstack.yml

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: .venv/.dev
	$(BIN)/python docs/generate_reference.py

test: lint
	tests/lab/install-packages.sh
	$(BIN)/pytest --numprocesses $(WORKERS) --dist worksteal -m 'not plugins and not extended'

test-quick: .venv/.dev
	$(BIN)/pytest --numprocesses 3 --dist worksteal -m 'not slow and not lab and not plugins and not extended'

test-extended: .venv/.dev
	tests/lab/install-packages.sh --extended
	$(BIN)/pytest --numprocesses $(WORKERS) --dist worksteal -m extended

test-plugins: .venv/.dev
	tests/lab/install-packages.sh
	tests/plugins/build.sh
	tests/plugins/build-kubernetes.sh
	$(BIN)/pytest -m plugins

# Rents a machine from a real account.
test-cloud: .venv/.dev
	@test -n "$(CLOUD)" || { echo "Name a backend of config.yml: make test-cloud CLOUD=digitalocean" >&2; exit 1; }
	$(BIN)/pytest tests/clouds/test_contract.py --real-cloud '$(CLOUD)'

# Each peer has an environment of its own, and only ever runs on a lab's network.
PEER_dstack := dstack==0.22.5
PEER_skypilot := skypilot==0.14.1
.venv/peers/%/.installed: | $(BIN)/uv
	$(BIN)/uv venv --quiet --allow-existing --python $(BIN)/python $(@D)
	$(BIN)/uv pip install --quiet --compile-bytecode --python $(@D)/bin/python $(PEER_$*)
	@touch $@

# ROWS="startup apply" chooses among the rows of docs/performance.md.
bench: .venv/.dev .venv/peers/dstack/.installed .venv/peers/skypilot/.installed
	@tests/lab/install-packages.sh >&2
	@$(BIN)/python -m benchmarks.speed $(ROWS)

constraints: | $(BIN)/uv
	$(BIN)/uv pip compile --quiet --universal --python-version 3.11 --all-extras --group dev --no-header \
		--no-annotate pyproject.toml --output-file constraints.txt
