PYTHON ?= python3
VENV ?= .venv
# The tests' own torch. Users may have any.
TORCH ?= torch==2.13.0
PIP_FLAGS ?=
BIN := $(abspath $(VENV))/bin
INSTALL := $(BIN)/python -m pip install --quiet $(PIP_FLAGS)
export PATH := $(BIN):$(PATH)
BACKENDS := ,ray,codeflare,dask,vertex,s3
MODEL := distilbert/distilbert-base-uncased
# An install copies the built extension, so it is made again when one of these changes.
FRONT_END := hatch_build.py package-lock.json $(shell find labextension/src labextension/style -type f)
NODE_MODULES := node_modules/.package-lock.json

.PHONY: demo lab model test test-live check-extras check lint soak bench docs screenshots

demo: $(VENV)/examples.installed
	mkdir -p build
	$(BIN)/papermill --log-output --no-progress-bar --cwd example-notebooks \
		example-notebooks/01-quickstart.ipynb build/01-quickstart.ipynb

lab: $(VENV)/examples.installed
	$(BIN)/jupyter lab example-notebooks

# The tests have no network, so this is fetched first. Without it one example is skipped.
model: $(VENV)/dev.installed
	-$(BIN)/python -c 'import huggingface_hub as hub; hub.snapshot_download("$(MODEL)", allow_patterns=["*.json", "*.txt", "*.safetensors"])'

test: model $(NODE_MODULES)
	scripts/loopback-only $(BIN)/pytest --numprocesses auto

# SOAK_SEED=N repeats a run. `make test` has a short form.
SOAK_JOBS ?= 200
soak: $(VENV)/dev.installed
	SOAK_JOBS=$(SOAK_JOBS) scripts/loopback-only $(BIN)/pytest tests/soak --capture=no

# On a real service, with the flags of [profiles.live-BACKEND] in dtrain.toml. It costs money.
test-live: $(VENV)/dev.installed
	@test -n "$(BACKEND)" || { echo "Say which: make test-live BACKEND=vertex"; exit 2; }
	$(BIN)/pytest tests/backends/test_contract.py --live "$(BACKEND)" --timeout 3600

check-extras:
	$(PYTHON) scripts/check_extras.py

check: lint
	$(BIN)/pytest --numprocesses auto -m "not slow"

lint: $(VENV)/dev.installed $(NODE_MODULES)
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/lint-imports
	$(BIN)/mypy
	npm run --silent lint

bench: $(VENV)/dev.installed $(NODE_MODULES)
	for benchmark in launch scale follower footprint capture round_trip images ray dask vertex clouds mpi server lab; do $(BIN)/python -m benchmarks.$$benchmark || status=1; done; exit $$status

docs: $(VENV)/dev.installed
	$(BIN)/python -m scripts.flags_page

screenshots: $(VENV)/dev.installed $(NODE_MODULES)
	$(BIN)/python -m scripts.screenshots

# After the install, whose build may run npm in the same folder.
$(NODE_MODULES): package-lock.json | $(VENV)/dev.installed
	npm ci --no-audit --no-fund

$(VENV)/%.installed: pyproject.toml $(FRONT_END)
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Python 3.11 or newer is needed: make PYTHON=python3.11 …")'
	test -x $(BIN)/pip || $(PYTHON) -m venv $(VENV)
	$(INSTALL) "pip>=25.1" "$(TORCH)"
	$(INSTALL) --editable ".[lab,papermill$(if $(filter dev,$*),$(BACKENDS))]" --group $*
# A step of its own, since pip takes far longer to resolve all at once.
	$(if $(filter dev,$*),$(INSTALL) --editable ".[all]")
	touch $@
