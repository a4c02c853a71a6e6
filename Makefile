PYTHON ?= python3
VENV ?= .venv
# The tests' own torch. Users may have any.
TORCH ?= torch==2.13.0
PIP_FLAGS ?=
BIN := $(abspath $(VENV))/bin
INSTALL := $(BIN)/python -m pip install --quiet $(PIP_FLAGS)
export PATH := $(BIN):$(PATH)
# Or an install with --no-compile would be compiled anew by every process.
unexport PYTHONDONTWRITEBYTECODE
BACKENDS := ,ray,codeflare,dask,vertex,s3
FRAMEWORKS := torch._dynamo, transformers.trainer, lightning, tensorflow, jax, distributed, ray.data, ray.train.torch, \
	ray.dashboard.head
MODEL := distilbert/distilbert-base-uncased
# An install copies the built extension, so it is made again when one of these changes.
FRONT_END := hatch_build.py package-lock.json $(shell find labextension/src labextension/style -type f)
NODE_MODULES := node_modules/.package-lock.json
# Prints what `.[all]` needs. To install that extra itself would build the extension a second time.
LIST_EXTRAS := import tomllib; extras = tomllib.load(open("pyproject.toml", "rb"))["project"]["optional-dependencies"]; \
	del extras["all"]; print(*sum(extras.values(), []), sep="\n")

.PHONY: demo lab model test test-examples test-live check-extras check lint soak bench docs screenshots

demo: $(VENV)/examples.installed
	mkdir -p build
	$(BIN)/papermill --log-output --no-progress-bar --cwd example-notebooks \
		example-notebooks/01-quickstart.ipynb build/01-quickstart.ipynb

lab: $(VENV)/examples.installed
	$(BIN)/jupyter lab example-notebooks

# The tests have no network, so this is fetched first. Without it two examples are skipped.
model: $(VENV)/dev.installed
	-$(BIN)/python -c 'import huggingface_hub as hub; hub.snapshot_download("$(MODEL)", allow_patterns=["*.json", "*.txt", "*.safetensors"])'

test: $(VENV)/frameworks.compiled $(NODE_MODULES)
	scripts/loopback-only $(BIN)/pytest --numprocesses auto -m "not example"

# Every example notebook but the quickstart, which `make test` runs.
test-examples: model $(VENV)/frameworks.compiled
	scripts/loopback-only $(BIN)/pytest --numprocesses auto -m example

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
	$(BIN)/pytest --numprocesses auto -m "not slow and not example"

lint: $(VENV)/dev.installed $(NODE_MODULES)
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/lint-imports
	$(BIN)/mypy
	npm run --silent lint

bench: $(VENV)/dev.installed $(NODE_MODULES)
	for benchmark in launch distribute scale follower footprint capture round_trip images ray dask vertex clouds mpi server lab; do $(BIN)/python -m benchmarks.$$benchmark || status=1; done; exit $$status

docs: $(VENV)/dev.installed
	$(BIN)/python -m scripts.flags_page

screenshots: $(VENV)/dev.installed $(NODE_MODULES)
	$(BIN)/python -m scripts.screenshots

# After --no-compile, ranks that start together would each compile their framework: over a minute in one test.
$(VENV)/frameworks.compiled: $(VENV)/dev.installed
	PYTHONPATH=tests/guard scripts/loopback-only $(BIN)/python -c 'import $(FRAMEWORKS)'
	touch $@

# After the install, whose build may run npm in the same folder.
$(NODE_MODULES): package-lock.json | $(VENV)/dev.installed
	$(BIN)/python -c 'import hatch_build, pathlib; exit(not hatch_build.has_current_packages(pathlib.Path()))' \
		|| npm ci --no-audit --no-fund
	touch $@

$(VENV)/%.installed: pyproject.toml $(FRONT_END)
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Python 3.11 or newer is needed: make PYTHON=python3.11 …")'
	test -x $(BIN)/pip || $(PYTHON) -m venv $(VENV)
	$(INSTALL) "pip>=25.1" "$(TORCH)"
	$(INSTALL) --editable ".[lab,papermill$(if $(filter dev,$*),$(BACKENDS))]" --group $*
# A step of its own, since pip takes far longer to resolve all at once.
	$(if $(filter dev,$*),$(BIN)/python -c '$(LIST_EXTRAS)' | $(INSTALL) --requirement /dev/stdin)
	touch $@
