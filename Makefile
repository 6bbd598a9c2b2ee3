PYTHON ?= python3
PORT ?= 8000
BIN := .venv/bin

# Without bytecode, each vLLM process takes half a minute longer to start.
unexport PYTHONDONTWRITEBYTECODE

GPU_DEFAULT := Qwen/Qwen3-8B --drafter z-lab/Qwen3-8B-DFlash-b16 --tree best-first
EMULATED_DEFAULT := HuggingFaceTB/SmolLM2-360M-Instruct \
	--drafter HuggingFaceTB/SmolLM2-135M-Instruct --tree star --max-model-len 4096
HAS_GPU = $(shell $(BIN)/python -c 'from graft.emulator import needed; print("" if needed() else 1)')
SERVE ?= $(if $(HAS_GPU),$(GPU_DEFAULT),$(EMULATED_DEFAULT))

.PHONY: serve test test-gpu bench lint patch lock

serve: patch
	$(BIN)/graft serve $(SERVE) --host 127.0.0.1 --port $(PORT) $(ARGS)

test: patch
	$(BIN)/pytest --numprocesses 2 --dist loadscope $(ARGS)

test-gpu: patch
	$(BIN)/pytest --gpu $(ARGS)

bench: patch
	$(BIN)/python -m scripts.bench $(if $(MODEL),--model $(MODEL)) $(if $(DRAFTER),--drafter $(DRAFTER)) $(ARGS)

lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

patch: .venv/installed
	$(BIN)/graft patch

lock: $(BIN)/uv
	$(BIN)/uv pip compile pyproject.toml --extra dev --python-version 3.11 --python-platform \
		x86_64-manylinux_2_35 --no-header --no-annotate --quiet --output-file requirements.lock

.venv/installed: pyproject.toml requirements.lock | $(BIN)/uv
	$(BIN)/uv pip install --python $(BIN)/python --requirement requirements.lock --editable .
	touch $@

$(BIN)/uv:
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet uv
