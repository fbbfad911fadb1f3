PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
export ORT_DISABLE_TELEMETRY := 1

.PHONY: install demo test test-slow test-deploy lint docs fuzz clean

install: $(VENV)/installed

$(VENV)/installed: pyproject.toml constraints.txt
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Graphmill needs Python 3.11 or newer: make PYTHON=python3.12 ...")'
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[dev]'
	@touch $@

demo: install
	$(BIN)/python jobs/examples/demo.py

test: install
	$(BIN)/pytest --quiet --numprocesses 2

# Real clusters, servers and downloads. A test skips with its reason where something is missing.
test-slow: install
	$(BIN)/pytest -m slow -rs --durations 10 --numprocesses 2 --dist loadfile

# The image, the systemd unit and the Kubernetes manifests. The script says what each needs.
test-deploy: install
	PATH="$(abspath $(BIN)):$$PATH" tests/deploy/try.sh /var/tmp/graphmill-deploy image service kubernetes

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# Rewrites the generated tables, and builds the manual into site/index.html.
docs: install
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[docs]'
	$(BIN)/python -m tests.reference
	$(BIN)/sphinx-build --quiet --fail-on-warning --fresh-env --conf-dir docs . site
	cp site/README.html site/index.html

fuzz: install
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[fuzz]'
	$(BIN)/python -m tests.engine.differential.fuzzer --graphs 50000
	$(BIN)/python -m tests.engine.model.wire_fuzzer -max_total_time=120

clean:
	rm -rf $(VENV) dist site demo-output demo-output.graphmill demo-output.html
