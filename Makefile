PYTHON ?= python3
VENV ?= .venv
PYTEST = $(VENV)/bin/pytest -n 2 --dist loadfile --no-loadscope-reorder
SUDO := $(if $(filter 0,$(shell id -u)),,sudo)
# Many images set this. Each of the tests' many processes would then compile all that it imports.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: run ablations figures bench gpu-check tpu-check test test-slow test-pod test-vllm test-kubernetes lint bubblewrap podman chromium

# For example: make run ARGS=--preset=tiny
run: $(VENV)/.installed bubblewrap
	$(VENV)/bin/swe17 run $(ARGS)

# For example: make ablations ARGS="muon --again"
ablations: $(VENV)/.installed bubblewrap
	$(VENV)/bin/python -m experiments.ablations $(ARGS)

figures: $(VENV)/.installed
	$(VENV)/bin/python -m experiments.ablations --draw
	$(VENV)/bin/python experiments/measurements/plot_curve.py experiments/results/default.jsonl experiments/results/default.png
	$(VENV)/bin/python experiments/measurements/plot_curve.py experiments/results/repo.jsonl experiments/results/repo.png

# For example: make bench ARGS=muon_vs_optax
bench: $(VENV)/.installed
	if nvidia-smi >/dev/null 2>&1; then $(VENV)/bin/pip install "jax[cuda12]==$(THIS_JAX)"; fi
	$(VENV)/bin/python -m experiments.bench $(ARGS)

# Each writes gpu-check.json or tpu-check.json. Once installed, it needs no network.
gpu-check tpu-check: %-check: $(VENV)/.installed-% bubblewrap
	$(VENV)/bin/python -m swe17_jax.checkup $* $(ARGS)

test: $(VENV)/.installed-test bubblewrap podman chromium
	$(PYTEST) -m 'not slow and not pod' $(ARGS)

test-slow: $(VENV)/.installed-test $(VENV)/share/cuda bubblewrap podman chromium
	$(PYTEST) -m slow $(ARGS)

# A whole run on roles of two processes each.
test-pod: $(VENV)/.installed-test bubblewrap
	$(VENV)/bin/pytest -m pod $(ARGS)

# Against a real server, on loopback.
test-vllm: $(VENV)/.installed-test bubblewrap
	experiments/bench/peers/install.sh vllm .bench/vllm
	$(VENV)/bin/pytest tests/engine/vllm/real_server.py $(ARGS)

# The sandbox's tests in pods of a real cluster. tests/support/kubernetes.py says what must be installed.
test-kubernetes: $(VENV)/.installed-test podman
	$(VENV)/bin/python -m tests.support.kubernetes $(VENV)/bin/pytest tests/sandbox tests/curation/test_import_harbor.py -k pod $(ARGS)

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

# Unpinned, pip would try every older JAX.
THIS_JAX = $$($(VENV)/bin/python -c 'import jax; print(jax.__version__)')

$(VENV)/.installed-gpu: $(VENV)/.installed
	$(VENV)/bin/pip install "jax[cuda12]==$(THIS_JAX)"
	touch $@

$(VENV)/.installed-tpu: $(VENV)/.installed
	$(VENV)/bin/pip install "jax[tpu]==$(THIS_JAX)"
	touch $@

# The GPU compiler, apart from the rest, since loading it would slow every other test's processes.
$(VENV)/share/cuda: | $(VENV)/.installed-test
	$(VENV)/bin/pip install --no-compile --no-deps --target $@ \
		jax-cuda12-pjrt==$(THIS_JAX) jax-cuda12-plugin==$(THIS_JAX) nvidia-cuda-nvcc-cu12

$(VENV)/.installed-test: pyproject.toml | $(VENV)/bin/pip
	$(VENV)/bin/pip install --no-compile -e '.[test]'  # most of torch and transformers is never imported
	$(VENV)/bin/pip install --no-compile --no-deps --upgrade --target $(VENV)/share/trl 'trl==1.20.*'  # for its chat templates
	# Where the TPU compiler cannot be had, its test is skipped.
	-$(VENV)/bin/pip install "jax[tpu]==$(THIS_JAX)"
	touch $@ $(VENV)/.installed

# Installs the packages $(2) unless the programs $(1) are there.
define system_packages
-@if $(foreach program,$(1),command -v $(program) >/dev/null &&) true; then :; \
elif command -v apt-get >/dev/null; then $(SUDO) apt-get update && $(SUDO) apt-get install -y $(2); \
elif command -v dnf >/dev/null; then $(SUDO) dnf install -y $(2); \
else echo "cannot install $(2): neither apt-get nor dnf is here" >&2; fi
endef

# Where it cannot be installed, swe17 itself says what to do instead.
bubblewrap:
	$(call system_packages,bwrap,bubblewrap)

# Where it cannot be installed, the tests of containers are skipped.
podman:
	$(call system_packages,podman runc,podman runc)

# Where it cannot be installed, the report's test in a browser is skipped.
chromium:
	$(call system_packages,chromium,chromium)
