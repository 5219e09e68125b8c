"""The whole recipe: its peak against `hf-qat plan`, its size limit, and how it scales with the budget."""

import os
import tempfile
import time
from collections.abc import Iterator
from typing import NamedTuple

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from benchmarks.quality.cases import SMOL
from benchmarks.shapes import LLAMA_8B, QWEN3_30B_A3B
from benchmarks.speed.large import float_folder, random_rows
from benchmarks.speed.measuring import Figure, in_fresh_process, peak_bytes
from hf_qat import load_packed
from hf_qat.cli import main
from hf_qat.integrations.transformers.language_model import open_skeleton
from hf_qat.layers.summary import gibibytes
from hf_qat.recipe import parse_settings
from hf_qat.recipe.memory import MemoryPlan
from hf_qat.serialization.folder import weight_bytes

# The second step is the first that has the optimizer's state beside its activations.
_SMALL_JOB = ["--train_tokens=1024", "--max_steps=2", "--gradient_checkpointing", "--embedding_bits=4"]
SHAPES = {"8B": ("llama", LLAMA_8B), "30B-A3B": ("qwen3_moe", QWEN3_30B_A3B)}
_FEW_BLOCKS = 2
_MODE_FLAGS = {"full": ["--optim=adamw_torch_8bit"], "scales": ["--max_size=650MB"]}


class _Run(NamedTuple):
    seconds: float
    peak: int
    planned: int
    weight_bytes: int

    def describe_peak(self) -> str:
        return f"{gibibytes(self.peak)}; planned {gibibytes(self.planned)}"


def large_recipe_figures(mode: str) -> Iterator[Figure]:
    flags = [f"--train_mode={mode}", *_MODE_FLAGS.get(mode, [])]
    with tempfile.TemporaryDirectory() as scratch:
        inputs = [f"--model_name_or_path={float_folder()}", f"--train_file={random_rows(scratch)}"]
        run = in_fresh_process(_run, [*inputs, *_SMALL_JOB, *flags])
    yield Figure(f"Peak of the recipe at 1.3B, `{' '.join(flags).replace('=', ' ')}`", run.describe_peak())
    yield Figure("The weights that it saved", f"{run.weight_bytes:,} bytes")


def few_blocks_figures(shape: str) -> Iterator[Figure]:
    """In the mode that the plan chooses for the whole model on one GPU."""
    flags = ["--train_mode=lora", "--train_tokens=1024", "--max_steps=2", "--gradient_checkpointing"]
    with tempfile.TemporaryDirectory(dir=".") as scratch:
        in_fresh_process(_write_blocks, shape, f"{scratch}/float")
        inputs = [f"--model_name_or_path={scratch}/float", f"--train_file={random_rows(scratch)}"]
        run = in_fresh_process(_run, [*inputs, *flags])
    yield Figure(f"Peak of the recipe on {_FEW_BLOCKS} blocks of {shape}, in `lora`", run.describe_peak())


def _write_blocks(shape: str, folder: str) -> None:
    kind, fields = SHAPES[shape]
    config = AutoConfig.for_model(kind, **fields | {"num_hidden_layers": _FEW_BLOCKS})
    AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
    AutoTokenizer.from_pretrained(SMOL).save_pretrained(folder)


def scaling_figures() -> Iterator[Figure]:
    flags = [f"--model_name_or_path={SMOL}"]
    small, large = (in_fresh_process(_run, [*flags, f"--train_tokens={n}"]) for n in (2048, 20_480))
    yield Figure("Peak of the recipe on SmolLM2-135M", small.describe_peak())
    yield Figure("Time at ten times the tokens", f"{large.seconds / small.seconds:.2f}x")
    yield Figure("Peak at ten times the tokens", f"{large.peak / small.peak:.2f}x")


def _run(flags: list[str]) -> _Run:
    with tempfile.TemporaryDirectory(dir=".") as scratch:
        os.environ["HF_QAT_CACHE"], output = scratch, f"{scratch}/out"
        flags = [*flags, f"--output_dir={output}"]
        settings = parse_settings(flags)
        plan = MemoryPlan(settings, open_skeleton(settings.options.model_name_or_path))
        planned, start = plan.peak(plan.choose()), time.perf_counter()
        main(["train", *flags])
        run = _Run(time.perf_counter() - start, peak_bytes(), planned, weight_bytes(output))
        if not load_packed(output)(torch.tensor([[1, 2]])).logits.isfinite().all():
            raise RuntimeError("The packed model does not run.")
        return run
