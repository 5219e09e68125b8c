PYTHON ?= python3
MODEL ?= HuggingFaceTB/SmolLM2-135M
OUTPUT ?= outputs/$(notdir $(MODEL))-int4
ARGS ?=

BIN := .venv/bin
INSTALLED := .venv/installed
SEES_GPU := $(BIN)/python -c "import sys, torch; sys.exit(not torch.cuda.is_available())"
TORCH_VERSION := $(shell sed -n 's/^torch==//p' constraints.txt)

.PHONY: install run test bench quality style build

install: $(INSTALLED)

# "===" rules out builds such as 2.13.0+cpu, which "==" accepts.
$(INSTALLED): pyproject.toml constraints.txt
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --constraint constraints.txt --editable ".[dev]"
	@if nvidia-smi -L >/dev/null 2>&1 && ! $(SEES_GPU); then \
		echo "This torch cannot use the GPU: installing the CUDA build."; \
		$(BIN)/python -m pip install --quiet "torch===$(TORCH_VERSION)"; \
		$(SEES_GPU) || echo "warning: torch still sees no GPU. Install a build for your driver into .venv."; \
	fi
	touch $@

run: $(INSTALLED)
	$(BIN)/accelerate launch --num_processes 1 --num_machines 1 --mixed_precision no --dynamo_backend no \
		recipes/int4.py --model_name_or_path "$(MODEL)" --output_dir "$(OUTPUT)" $(ARGS)

test: $(INSTALLED)
	$(BIN)/python -m pytest $(ARGS)

bench: $(INSTALLED)
	$(BIN)/python -m benchmarks.speed $(ARGS)

quality: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

style: $(INSTALLED)
	$(BIN)/ruff format .
	$(BIN)/ruff check --fix .

build: $(INSTALLED)
	$(BIN)/python -m build
