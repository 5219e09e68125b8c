"""The recipe's `TrainingArguments`: the user's, over defaults that suit the device and the objective."""

import os
from pathlib import Path
from typing import Any

import torch
from transformers import TrainingArguments
from transformers.integrations import get_available_reporting_integrations
from transformers.trainer import TRAINER_STATE_NAME
from transformers.utils import is_liger_kernel_available

from hf_qat.errors import QATError
from hf_qat.formats.folder import require_manifest
from hf_qat.kernels.device import default_device, fastest_dtype
from hf_qat.layers.plan import Plan
from hf_qat.recipe.layout import ONE_PROCESS, PATIENCE_SECONDS, Layout
from hf_qat.recipe.rehearsal import blaming, rehearse
from hf_qat.recipe.settings import Settings
from hf_qat.training.arguments import check_arguments, refuse_deepspeed

CHECKPOINTING = next(
    name
    for name in ("activation_checkpointing", "gradient_checkpointing")
    if hasattr(TrainingArguments, name)
)
"""Transformers renamed this field within the range that we support."""
_WITHOUT_EFFECT = {
    "do_train": "it always trains",
    "do_eval": "it always scores",
    "do_predict": "it has no test split",
    "hub_strategy": "it uploads once, at the end",
    "hub_always_push": "it uploads once, at the end",
    "label_names": "it makes its own labels",
    "remove_unused_columns": "it makes its own columns",
    "length_column_name": "it knows the lengths of its rows",
}
_IN_SPLIT_LAYOUTS = (
    *("output_dir", "seed", "data_seed", "use_cpu", "bf16", "tf32", "ddp_timeout", "ddp_backend"),
    *("per_device_train_", "gradient_accumulation", "max_steps", "num_train_epochs", CHECKPOINTING),
    *("learning_rate", "lr_scheduler", "warmup", "optim", "adam_", "weight_decay", "max_grad_norm"),
    *(
        "logging_s",
        "logging_first",
        "report_to",
        "run_name",
        "project",
        "disable_tqdm",
        "push_to_hub",
        "hub_",
    ),
    *("save_strategy", "save_steps", "save_total_limit", "resume_from", "gradient_checkpointing"),
)
"""The starts of the names that the loop for FSDP and pipelines follows."""
_DEFAULTS: dict[str, dict[str, Any]] = {
    "distill": {"adam_beta2": 0.99, "adam_epsilon": 1e-12},
    "finetune": {"learning_rate": 5e-5, "warmup_steps": 0.05},
}
_FEWEST_UPDATES = 8
"""A fine-tune on little data takes smaller batches, or an epoch might be a single update."""


def training_arguments(
    settings: Settings, row_length: int, layout: Layout = ONE_PROCESS, tokens: int | None = None
) -> TrainingArguments:
    """`tokens` are those of the training rows, once the user's data has been read."""
    given = {
        name.replace("gradient_checkpointing", CHECKPOINTING): value
        for name, value in settings.training.items()
    }
    refuse_deepspeed(given.get("deepspeed"))  # before TrainingArguments asks for its package
    for name in given if layout.is_split else ():
        if not name.startswith(_IN_SPLIT_LAYOUTS):
            raise QATError(f"--{name} has no effect with {layout}: drop it.")
    for name, reason in _WITHOUT_EFFECT.items():
        if name in given:
            raise QATError(f"--{name} has no effect in the recipe, because {reason}: drop it.")
    for name in given:
        if name.startswith("hub_") and not given.get("push_to_hub"):
            raise QATError(f"--{name} has no effect without --push_to_hub: add that, or drop it.")
    if given.get("save_only_model"):
        raise QATError("--save_only_model would leave checkpoints that cannot resume exactly: drop it.")
    # The recipe uploads and removes checkpoints itself. A token would be saved in training_args.bin.
    ours = {"push_to_hub": False, "hub_token": None, "save_total_limit": None}
    with blaming(given, ""):
        arguments = TrainingArguments(**{**_defaults(settings, row_length, layout, tokens), **given, **ours})
    rehearse(arguments, settings.training)
    check_arguments(arguments)
    if layout.is_split:
        _check_split(arguments, layout)
    _check_what_trainer_checks_late(arguments, settings.options.objective)
    return arguments


def _check_split(arguments: TrainingArguments, layout: Layout) -> None:
    if arguments.mixed_precision == "fp16":
        raise QATError(f"fp16 needs a loss scale, which is not kept with {layout}: use bf16 or fp32.")
    if layout.is_sharded and arguments.optim not in ("adamw_torch", "adamw_torch_fused", "sgd"):
        raise QATError(f"--optim {arguments.optim.value} cannot be sharded: use adamw_torch_fused.")
    if arguments.gradient_accumulation_steps < layout.stages:
        raise QATError(
            f"A pipeline needs a micro-batch for each stage: "
            f"use --gradient_accumulation_steps {layout.stages} or more."
        )


def _check_what_trainer_checks_late(arguments: TrainingArguments, objective: str) -> None:
    if missing := set(arguments.report_to) - {"none", "all", *get_available_reporting_integrations()}:
        raise QATError(
            f"--report_to {min(missing)} is unknown or not installed: install it, or drop the flag."
        )
    if arguments.metric_for_best_model not in (None, "loss", "eval_loss"):
        raise QATError("The recipe's only metric is the loss: drop --metric_for_best_model.")
    if arguments.save_strategy == "best" and arguments.metric_for_best_model is None:
        raise QATError("--save_strategy best has no metric to go by: add --load_best_model_at_end.")
    if arguments.use_liger_kernel and not is_liger_kernel_available():
        raise QATError("--use_liger_kernel needs the liger-kernel package: install it, or drop the flag.")
    if arguments.debug:
        raise QATError("--debug cannot follow a model that is run without its head: drop it.")
    if arguments.label_smoothing_factor and objective == "distill":
        raise QATError("Distillation has no labels to smooth: drop the flag, or use --objective finetune.")


def check_checkpoint(settings: Settings, plan: Plan | None) -> None:
    """Without a plan, the checkpoint is not one of a quantized model that opens on its own."""
    folder = settings.training.get("resume_from_checkpoint")
    if not folder:
        return
    if not Path(folder, TRAINER_STATE_NAME).is_file():
        raise QATError(f"{folder} is not a checkpoint: give --resume_from_checkpoint a checkpoint-N folder.")
    if plan is None:
        return
    manifest = require_manifest(folder)
    if settings.options.max_minutes is not None:
        tokens = manifest.settings.get("recipe", {}).get("train_tokens")
        raise QATError(f"--max_minutes would choose a new budget: resume with --train_tokens {tokens}.")
    if settings.options.max_size is None and manifest.schemes != plan.schemes:
        raise QATError(f"{folder} has other bits, groups or layers: resume with the flags of its run.")


def _defaults(settings: Settings, row_length: int, layout: Layout, tokens: int | None) -> dict[str, Any]:
    given = settings.training.keys()
    device = torch.device("cpu") if settings.training.get("use_cpu") else default_device()
    rows = max(1, (1024 if device.type == "cpu" else 4096) // row_length)
    if tokens is not None and settings.options.objective == "finetune":
        rows = min(rows, max(1, tokens // (_FEWEST_UPDATES * row_length * layout.replicas)))
    saves = given & {"save_steps", "save_total_limit", "load_best_model_at_end"}
    evaluates = given & {"eval_steps", "load_best_model_at_end"}
    defaults = {
        **_DEFAULTS[settings.options.objective],
        "num_train_epochs": 1,
        "per_device_train_batch_size": rows,
        "per_device_eval_batch_size": rows,
        "logging_steps": 0.1,
        "save_strategy": "steps" if saves else "no",
        "eval_strategy": "steps" if evaluates else "no",
        "logging_nan_inf_filter": False,
        "ddp_find_unused_parameters": False,
        "ddp_timeout": PATIENCE_SECONDS,
        "prediction_loss_only": True,
        "remove_unused_columns": False,
        "use_cpu": device.type == "cpu",
        "dataloader_pin_memory": device.type == "cuda",
    }
    if layout.stages > 1:
        # Four for each stage keep a pipeline busy, and each further one quantizes all weights again.
        micro_batches = min(max(rows, layout.stages), 4 * layout.stages)
        defaults |= {
            "per_device_train_batch_size": max(1, rows // micro_batches),
            "gradient_accumulation_steps": micro_batches,
        }
    if "load_best_model_at_end" in given:  # Trainer needs its saves to fall on evaluations
        interval = settings.training.get("eval_steps") or settings.training.get("save_steps") or 0.25
        defaults |= {"eval_steps": interval, "save_steps": interval}
    if not given & {"bf16", "fp16"} and os.environ.get("ACCELERATE_MIXED_PRECISION", "no") == "no":
        dtype = fastest_dtype(device)
        defaults |= {"bf16": dtype == torch.bfloat16, "fp16": dtype == torch.float16 and not layout.is_split}
    return defaults
