PYTHON ?= python3
BIN := .venv/bin
# For `make bench`: the model, more servers to race as NAME=URL, and where to draw the result.
MODEL ?= HuggingFaceTB/SmolLM2-135M-Instruct
PEERS ?=
CHART ?= $(if $(PEERS),docs,build)/race.png

.PHONY: setup demo test lint bench

setup: .venv/ready

.venv/ready: pyproject.toml constraints.txt
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(BIN)/pip install --constraint constraints.txt --editable ".[dev]"
# Its metadata asks for an old NumPy that it does not need.
	$(BIN)/pip install --constraint constraints.txt --no-deps openpi-client
	touch $@

.venv/clients: tests/serve/clients/requirements.txt | .venv/ready
	rm -rf $@
	$(BIN)/pip install --no-deps --target $@ --requirement $<

demo: setup
	$(BIN)/tenuto demo

# Tests about threads set their own number. Even on two cores a third worker pays, since the
# others often wait for a server to start.
test: setup .venv/clients
	OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses 3 --dist loadfile --no-loadscope-reorder \
		--durations 15

lint: setup
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: setup
	$(BIN)/python benchmarks/race.py tenuto=serve $(PEERS) --model "$(MODEL)" \
		--workloads solo crowd chat --chart $(CHART)
	$(BIN)/python benchmarks/limits.py "$(MODEL)"
	$(BIN)/python benchmarks/overhead.py
