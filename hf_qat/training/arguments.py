"""Reads `TrainingArguments` for QAT, and refuses the settings that it cannot work with."""

import os

import torch
from transformers import TrainingArguments

from hf_qat import ranks
from hf_qat.errors import QATError

CHECKPOINTING = next(
    name
    for name in ("activation_checkpointing", "gradient_checkpointing")
    if hasattr(TrainingArguments, name)
)
"""The `TrainingArguments` field for activation checkpointing, whose name differs by transformers version."""


def data_seed(args: TrainingArguments) -> int:
    return args.seed if args.data_seed is None else args.data_seed


def compute_dtype(args: TrainingArguments) -> torch.dtype:
    return {"bf16": torch.bfloat16, "fp16": torch.float16}.get(args.mixed_precision, torch.float32)


def skip_warmup_of_single_step(args: TrainingArguments, steps: int) -> None:
    """A warm-up ratio is rounded up to one step, whose rate is 0, so a one-step run would learn nothing."""
    if steps == 1 and args.warmup_steps < 1:
        args.warmup_steps = 0


def check_arguments(args: TrainingArguments) -> None:
    if int(os.environ.get("WORLD_SIZE", 1)) > 1 and ranks.count() == 1:
        raise QATError(
            "The processes are not connected, so each would train its own copy: on CPUs, set use_cpu=True."
        )
    refuse_deepspeed(args.deepspeed)
    if getattr(args, "use_vllm", False):
        raise QATError("use_vllm would generate with latent weights, not the quantized ones: switch it off.")
    if args.optim.startswith(("galore", "apollo")):
        raise QATError(f'optim={args.optim} cannot reach latent weights: use QATConfig(train_mode="lora").')


def check_optimizer(args: TrainingArguments) -> None:
    if any(kind in args.optim for kind in ("schedule_free", "lomo", "layerwise")):
        raise QATError(f"optim={args.optim} cannot give the scales their own rate: use AdamW or Adafactor.")


def refuse_deepspeed(config: object) -> None:
    if config or os.environ.get("ACCELERATE_USE_DEEPSPEED", "").lower() == "true":
        raise QATError(
            "QAT does not run under DeepSpeed: use FSDP2 in its place, with `distributed_type: FSDP` and "
            "`fsdp_version: 2` in the Accelerate config."
        )
