PYTHON ?= python3
PORT ?= 8000
TAG ?= latest
BASE_IMAGE ?= vllm/vllm-openai:v0.36.0
BIN := .venv/bin
PYTHONS := 3.11 3.12 3.13 3.14
CPUS := x86_64 aarch64
RESOLVE := $(BIN)/uv pip compile pyproject.toml --extra dev --no-header --no-annotate --quiet

# Without bytecode, each vLLM process takes half a minute longer to start.
unexport PYTHONDONTWRITEBYTECODE

GPU_DEFAULT := Qwen/Qwen3-8B --drafter z-lab/Qwen3-8B-DFlash-b16 --tree best-first
EMULATED_DEFAULT := HuggingFaceTB/SmolLM2-360M-Instruct \
	--drafter HuggingFaceTB/SmolLM2-135M-Instruct --tree star --max-model-len 4096
HAS_GPU = $(shell $(BIN)/python -c 'from graft.emulator import needed; print("" if needed() else 1)')
SERVE ?= $(if $(HAS_GPU),$(GPU_DEFAULT),$(EMULATED_DEFAULT))

PATCHES = $(sort $(filter-out __init__,$(basename $(notdir $(wildcard patches/*.py)))))
COMMIT = $(shell git describe --always --dirty --abbrev=40 --exclude='*')

.PHONY: serve client image stock test test-gpu test-cards test-image bench lint patch check-newest lock check-lock

serve: patch
	$(BIN)/graft serve $(SERVE) --control control/control.yaml --host 127.0.0.1 --port $(PORT) $(ARGS)

# ctl, status, ab and tune, without vLLM and torch.
client: $(BIN)/uv
	printf 'vllm\ncuda-core\n' | $(BIN)/uv pip install --python $(BIN)/python --excludes /dev/stdin \
		--constraint requirements.lock --editable .

# The values reach docker through the environment, so they need no quoting.
export EXPERIMENTS FLAGS
image:
	docker build --tag graft:$(TAG) --build-arg BASE_IMAGE=$(BASE_IMAGE) --build-arg EXPERIMENTS \
		$(if $(PLATFORM),--platform $(PLATFORM)) \
		--build-arg FLAGS --build-arg STOCK=$(or $(STOCK),0) --build-arg COMMIT=$(COMMIT) \
		--build-arg PATCHES="$(if $(filter 1,$(STOCK)),,$(PATCHES))" .

stock:
	$(MAKE) image TAG=stock STOCK=1

test: patch
	$(BIN)/pytest --numprocesses 2 --dist loadscope $(ARGS)

test-gpu: patch
	$(BIN)/pytest --gpu $(ARGS)

test-cards: patch
	$(BIN)/pytest --numprocesses 2 --thorough tests/cards $(ARGS)

test-image: patch
	$(BIN)/pytest --image tests/image $(ARGS)

bench: patch
	$(BIN)/python -m scripts.bench $(or $(BENCH),serving) $(if $(MODEL),--model $(MODEL)) \
		$(if $(DRAFTER),--drafter $(DRAFTER)) $(ARGS)

# mypy gets the folders as they are installed, so that it follows imports of graft.experimental.
lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	rm -rf .venv/layout && mkdir -p .venv/layout/graft
	ln -sr graft/* experimental patches .venv/layout/graft
	$(BIN)/mypy --package graft --package scripts --module setup

patch: .venv/installed
	$(BIN)/graft patch

check-newest: client
	$(BIN)/python -m scripts.upgrade --check

lock: $(BIN)/uv
	$(RESOLVE) --universal --python-version $(firstword $(PYTHONS)) --output-file requirements.lock

# For each Python and CPU, the lock must have a solution, and pin every package of it.
check-lock: $(BIN)/uv
	set -e; for python in $(PYTHONS); do for cpu in $(CPUS); do \
		$(RESOLVE) requirements.lock --python-version $$python --python-platform $$cpu-manylinux_2_35 \
			--only-binary :all: --output-file .venv/resolved-$$python.txt; \
		if cut -d ' ' -f 1 requirements.lock | grep -vxFf - .venv/resolved-$$python.txt; then \
			echo "Python $$python on $$cpu needs those too. Run make lock."; exit 1; \
		fi; \
		echo "The lock resolves on Python $$python, on $$cpu."; \
	done; done

.venv/installed: pyproject.toml setup.py requirements.lock | $(BIN)/uv
	$(BIN)/uv pip install --python $(BIN)/python --requirement requirements.lock --editable .
	touch $@

$(BIN)/uv:
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet uv
