PYTHON ?= python3
MODEL ?= HuggingFaceTB/SmolLM2-135M
OUTPUT ?= outputs/$(notdir $(MODEL))-int4
ARGS ?=
PHASES ?= recipes/configs/gpt2
LAUNCH ?= --num_processes 1 --num_machines 1 --mixed_precision no --dynamo_backend no

BIN := .venv/bin
INSTALLED := .venv/installed
SEES_GPU := $(BIN)/python -c "import sys, torch; sys.exit(not torch.cuda.is_available())"
TORCH_VERSION := $(shell sed -n 's/^torch==//p' constraints.txt)
LOWEST_TRANSFORMERS := $(shell sed -n 's/.*"transformers>=\([0-9.]*\),.*/\1/p' pyproject.toml)
LOWEST_TORCH := $(shell sed -n 's/.*"torch>=\([0-9.]*\),.*/\1/p' pyproject.toml)

.PHONY: install run phases test test-all test-kills test-versions sweep gpu-check vllm-check bench quality style build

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
	$(BIN)/accelerate launch $(LAUNCH) recipes/int4.py \
		--model_name_or_path "$(MODEL)" --output_dir "$(OUTPUT)" $(ARGS)

# Status 3 is a missed gate: the model is there, so the later phases still run.
phases: $(INSTALLED)
	@test -n "$(TRAIN)" -a -n "$(EVAL)" || { echo "error: Name the texts: make phases TRAIN=FILE EVAL=FILE"; exit 2; }
	@missed=0; for phase in baseline int8 int4; do \
		$(BIN)/python recipes/$$phase.py --config "$(PHASES)-$$phase.yaml" \
			--train_file "$(TRAIN)" --eval_file "$(EVAL)" $(ARGS); \
		status=$$?; case $$status in 0) ;; 3) missed=3 ;; *) exit $$status ;; esac; \
	done; \
	$(BIN)/hf-qat compare $(foreach phase,baseline int8 int4,"$$(sed -n 's/^output_dir: *//p' "$(PHASES)-$(phase).yaml")") \
		&& exit $$missed

test: $(INSTALLED)
	$(BIN)/python -m pytest --numprocesses auto --maxprocesses 4 --dist worksteal $(ARGS)

test-all:
	$(MAKE) test ARGS="--slow $(ARGS)"

test-kills: $(INSTALLED)
	$(BIN)/python -m pytest tests/recipe/test_resuming.py -k random_moments --kills 100 --numprocesses auto $(ARGS)

# The lowest torch and transformers that pyproject.toml admits, then the newest transformers, each in a new environment.
test-versions:
	@for wanted in "torch~=$(LOWEST_TORCH).0 transformers~=$(LOWEST_TRANSFORMERS).0" "torch==$(TORCH_VERSION) transformers"; do \
		$(PYTHON) -m venv --clear .venv-versions && \
		.venv-versions/bin/python -m pip install --quiet --editable ".[dev]" $$wanted && \
		.venv-versions/bin/python -m pytest --slow --numprocesses auto --maxprocesses 4 --dist worksteal $(ARGS) || exit 1; \
	done

sweep: $(INSTALLED)
	$(BIN)/python -m benchmarks.architectures $(ARGS)

# It installs nothing, so that it runs offline: without .venv it takes $(PYTHON) as it is.
gpu-check:
	@$(if $(wildcard $(INSTALLED)),$(BIN)/python,$(PYTHON)) -m benchmarks.gpu_check $(ARGS)

# vLLM pins its own torch, so it gets an environment of its own: 9 GB, and no GPU is needed.
.venv-vllm/installed: benchmarks/serving/reader/pyproject.toml
	$(PYTHON) -m venv .venv-vllm
	.venv-vllm/bin/python -m pip install --quiet --editable benchmarks/serving/reader
	touch $@

vllm-check: $(INSTALLED) .venv-vllm/installed
	$(BIN)/python -m benchmarks.serving --python .venv-vllm/bin/python $(ARGS)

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
