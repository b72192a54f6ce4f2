PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: install run test test-gpu test-providers test-airflow test-lowest chaos lint format bench

# Each process would otherwise compile the source anew, wherever Python is told to write no bytecode.
install: $(VENV)/.installed
	@$(BIN)/python -m compileall -q rayflow

# uv installs the same packages as pip, many times faster.
$(VENV)/.installed: pyproject.toml
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Rayflow needs Python 3.11 or newer: make PYTHON=python3.11 ...")'
	test -x $(BIN)/pip || $(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet uv
	$(BIN)/uv pip install --quiet --python $(BIN)/python --editable '.[test,lint]' --compile-bytecode \
		|| $(BIN)/pip install --quiet --editable '.[test,lint]'
	touch $@

run: install
	exec $(BIN)/rayflow standalone

# Three processes for two cores, since the tests of real installations spend much of their time waiting.
test: install
	$(BIN)/pytest --numprocesses 3 --dist loadgroup --no-loadscope-reorder

# For a machine with an idle NVIDIA GPU, where pip gives a CUDA build of PyTorch.
test-gpu: install
	$(BIN)/pip install --quiet --editable '.[torch]'
	$(BIN)/pytest -m gpu

# The faults at full length. CI runs the same tests in a short form.
chaos: install
	SIMULATIONS=1000 $(BIN)/pytest tests/scheduler/test_simulation.py tests/scheduler/test_sharing_simulation.py --timeout 3600
	CHAOS=long $(BIN)/pytest -m slow --timeout 3600 --capture=tee-sys

# An environment of their own has the providers without Airflow. Airflow lies in a folder beside them, for the tests
# that put it on the path.
PROVIDERS := .venv-providers
INSTALL_THERE := $(BIN)/uv pip install --quiet --python $(PROVIDERS)/bin/python

$(PROVIDERS)/.installed: pyproject.toml $(wildcard tests/providers/*.txt) | install
	$(BIN)/uv venv --quiet --clear --python $(BIN)/python $(PROVIDERS)
	$(INSTALL_THERE) --editable . --requirements tests/providers/requirements.txt --excludes tests/providers/excludes.txt
	$(INSTALL_THERE) --no-deps apache-airflow-providers-google==22.8.0
	$(INSTALL_THERE) --no-deps --target $(PROVIDERS)/with-airflow \
		apache-airflow-core==3.3.2 apache-airflow-task-sdk==1.3.2 apache-airflow-providers-standard==1.22.1
	touch $@

test-providers: $(PROVIDERS)/.installed
	PYTHONDONTWRITEBYTECODE= $(PROVIDERS)/bin/pytest tests/providers

# Real Airflows, each in an environment of its own, write the databases that these tests import.
AIRFLOWS := 2.11.2 3.3.2

# Airflow 2 cannot use its Fernet key with a newer cryptography.
.venv-airflow/%/.installed: | install
	$(BIN)/uv venv --quiet --clear --python $(BIN)/python $(@D)
	$(BIN)/uv pip install --quiet --python $(@D)/bin/python apache-airflow==$* psycopg2-binary asyncpg 'cryptography<47'
	touch $@

test-airflow: $(AIRFLOWS:%=.venv-airflow/%/.installed)
	AIRFLOWS='$(AIRFLOWS)' $(BIN)/pytest --numprocesses 2 --dist loadgroup tests/real_airflow

# An environment of its own has the lowest version of each dependency that pyproject.toml allows. These tests use most.
LOWEST := .venv-lowest
LOWEST_TESTS := tests/test_dependencies.py tests/timetables/test_recorded_cases.py tests/bundles/test_projects.py \
	tests/sdk/values/test_encoding.py tests/store/db/test_migrations.py tests/ui/test_shown_values.py \
	tests/cli/test_commands.py::test_bad_command_names_its_cause tests/standalone/test_default_start.py

$(LOWEST)/.installed: pyproject.toml | install
	$(BIN)/uv venv --quiet --clear --python $(BIN)/python $(LOWEST)
	$(BIN)/uv pip install --quiet --python $(LOWEST)/bin/python --resolution lowest-direct --editable .
	$(BIN)/uv pip install --quiet --python $(LOWEST)/bin/python hypothesis playwright pytest pytest-timeout pytest-xdist time-machine
	touch $@

test-lowest: $(LOWEST)/.installed
	PYTHONDONTWRITEBYTECODE= $(LOWEST)/bin/pytest --numprocesses 2 --dist loadgroup -m 'not gpu' $(LOWEST_TESTS)

lint: install
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

format: install
	$(BIN)/ruff check --fix
	$(BIN)/ruff format

# With PyTorch and pandas, which the steps that need a clean process import, and what users have beside them.
bench: install
	$(BIN)/pip install --quiet torch==2.13.0 --editable '.[torch,ml-test]'
	$(BIN)/python -m benchmarks
