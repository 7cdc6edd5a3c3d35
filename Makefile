# `make demo` and `make test` set up .venv first. PYTHON picks the interpreter for that.
PYTHON ?= python3
RANKS ?= 4
# Many tests start several ranks each. On few cores, one file's such tests must not overlap.
CORES := $(shell nproc)
WORKERS ?= $(shell n=$$(( $(CORES) / 3 )); echo $$(( n > 6 ? 6 : n < 2 ? 2 : n )))
SHARING := $(shell [ $(CORES) -lt 6 ] && echo loadfile || echo worksteal)

BIN := .venv/bin
CPP := $(shell find csrc tests benchmarks examples -name '*.cuh' -o -name '*.cu' -o -name '*.hpp' -o -name '*.cpp')

.PHONY: demo test lint format clean

demo: .venv/.runs
	PYTHON=$(BIN)/python launch/mpirun.sh $(RANKS) -m distmm demo

test: .venv/.tests
	$(BIN)/python -m pytest -n $(WORKERS) --dist $(SHARING) $(PYTEST_FLAGS)

lint: .venv/.lints
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/clang-format --dry-run -Werror $(CPP)

format: .venv/.lints
	$(BIN)/ruff check --fix-only .
	$(BIN)/ruff format .
	$(BIN)/clang-format -i $(CPP)

clean:
	rm -rf .venv build dist

.venv/.runs: pyproject.toml tools/set-up.sh
	PYTHON=$(PYTHON) tools/set-up.sh run
	touch $@

.venv/.tests: .venv/.runs
	tools/set-up.sh test
	touch $@

.venv/.lints: .venv/.runs
	tools/set-up.sh lint
	touch $@
