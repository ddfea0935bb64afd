PYTHON ?= $(shell for name in python3.11 python3.12 python3.13; do $$name -c '' 2>/dev/null && break; name=python3; done; echo $$name)
VENV ?= .venv
BIN := $(VENV)/bin

# The recipe's shell asks for the version, because make would do so before the environment exists.
LOCK = locks/$$($(BIN)/python -c 'import sys; print(*sys.version_info[:2], sep=".")').txt
# uv takes seconds over these packages, and pip minutes.
INSTALL = $(BIN)/uv pip install --quiet --python $(BIN)/python --constraints $(LOCK) --build-constraints $(LOCK)
PYTEST = $(BIN)/python -m pytest -n auto --maxprocesses 4 --dist loadfile --no-loadscope-reorder
SELECTION ?= not thorough and not in_ci

# uv leaves compiling to the first import, and every worker process would otherwise do it again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-all lint check-c lock upgrade

demo: $(VENV)/.installed
	$(BIN)/python -m t5_export.main --gin_file=export.gin
	echo 'translate English to German: The house is wonderful.' | $(BIN)/python -m t5_export.main predict exports/t5

test: $(VENV)/.installed-for-tests
	$(PYTEST) -m '$(SELECTION)'

test-all: $(VENV)/.installed-for-tests
	$(PYTEST)

lint: $(VENV)/.installed-for-tests
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

check-c: $(VENV)/.installed-for-tests
	tools/check_c.sh $(BIN)/python

lock: $(BIN)/uv
	tools/lock.sh $(BIN)/uv

upgrade: $(BIN)/uv
	tools/lock.sh $(BIN)/uv --upgrade

$(BIN)/uv:
	test -x $(BIN)/pip || $(PYTHON) -m venv $(VENV)
	@test -f $(LOCK) || { echo "error: there is no $(LOCK). Remove $(VENV), and add PYTHON=python3.13 or another in locks/." >&2; exit 1; }
	$(BIN)/pip install --quiet --constraint $(LOCK) uv

# t5 asks for tensorflow-datasets under two names that share one directory, so one of them is laid down again, whole.
$(VENV)/.installed: setup.py $(wildcard locks/*.txt) | $(BIN)/uv
	$(INSTALL) -e . uv
	$(INSTALL) --no-deps --reinstall tensorflow-datasets
	touch $@

# torch comes through pip, which follows a configured source of CPU builds.
$(VENV)/.installed-for-tests: $(VENV)/.installed
	$(BIN)/pip install --quiet --constraint $(LOCK) torch==2.13.0
	$(INSTALL) -e '.[test,torch]'
	touch $@
