PYTHON ?= python3
VENV ?= .venv
SUDO := $(if $(filter 0,$(shell id -u)),,sudo)

.PHONY: run test lint bubblewrap

# For example: make run ARGS=--preset=tiny
run: $(VENV)/.installed bubblewrap
	$(VENV)/bin/swe17 run $(ARGS)

test: $(VENV)/.installed-test bubblewrap
	$(VENV)/bin/pytest -n 2 --dist loadfile --no-loadscope-reorder $(ARGS)

lint: $(VENV)/.installed-test
	$(VENV)/bin/ruff check .
	$(VENV)/bin/ruff format --check .
	$(VENV)/bin/mypy
	$(VENV)/bin/lint-imports

$(VENV)/bin/pip:
	$(PYTHON) -m venv $(VENV) || { $(SUDO) apt-get update && $(SUDO) apt-get install -y python3-venv && $(PYTHON) -m venv $(VENV); }

$(VENV)/.installed: pyproject.toml | $(VENV)/bin/pip
	$(VENV)/bin/pip install -e .
	touch $@

$(VENV)/.installed-test: pyproject.toml | $(VENV)/bin/pip
	$(VENV)/bin/pip install -e '.[test]'
	$(VENV)/bin/pip install --no-deps --upgrade --target $(VENV)/share/trl 'trl==1.20.*'  # for its chat templates
	touch $@ $(VENV)/.installed

# Where it cannot be installed, swe17 itself says what to do instead.
bubblewrap:
	-@if command -v bwrap >/dev/null; then :; \
	elif command -v apt-get >/dev/null; then $(SUDO) apt-get update && $(SUDO) apt-get install -y bubblewrap; \
	elif command -v dnf >/dev/null; then $(SUDO) dnf install -y bubblewrap; \
	else echo "bubblewrap is not installed, and neither apt-get nor dnf is here to install it" >&2; fi
