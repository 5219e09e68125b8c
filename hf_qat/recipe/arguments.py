"""The recipe's `TrainingArguments`: the user's flags over defaults that suit the device and the objective.

Whatever `Trainer` would refuse only after calibration is refused here, before any weight is read.
"""

import os
import warnings
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, TensorDataset
from transformers import Trainer, TrainingArguments, get_scheduler
from transformers.integrations import get_available_reporting_integrations
from transformers.utils import is_liger_kernel_available

from hf_qat.errors import QATError, first_line
from hf_qat.integrations.launcher import processes_asked_for
from hf_qat.integrations.private_names import use_one_gpu
from hf_qat.kernels.device import default_device, fastest_dtype
from hf_qat.recipe.settings import Settings
from hf_qat.training.arguments import CHECKPOINTING, check_arguments, refuse_deepspeed
from hf_qat.training.parallel.layout import ONE_PROCESS, ProcessLayout

DDP_TIMEOUT_SECONDS = 7200
"""The other ranks wait this long while the first one saves or scores."""
_WITHOUT_EFFECT = {
    "do_train": "it always trains",
    "do_eval": "it always scores",
    "do_predict": "it has no test split",
    "hub_strategy": "it uploads once, at the end",
    "hub_always_push": "it uploads once, at the end",
    "label_names": "it makes its own labels",
    "remove_unused_columns": "it makes its own columns",
    "length_column_name": "it knows the lengths of its sequences",
}
_IN_SPLIT_LAYOUTS = (
    *("output_dir", "seed", "data_seed", "use_cpu", "bf16", "tf32", "ddp_timeout", "ddp_backend"),
    *("per_device_train_", "gradient_accumulation", "max_steps", "num_train_epochs", CHECKPOINTING),
    *("learning_rate", "lr_scheduler", "warmup", "optim", "adam_", "weight_decay", "max_grad_norm"),
    *("logging_s", "logging_first", "report_to", "run_name", "project", "disable_tqdm"),
    *("push_to_hub", "hub_"),
    *("save_strategy", "save_steps", "save_total_limit", "resume_from", "gradient_checkpointing"),
)
"""The starts of the flags that the loop for FSDP and pipelines follows."""
_DEFAULTS: dict[str, dict[str, Any]] = {
    "distill": {"adam_beta2": 0.99, "adam_epsilon": 1e-12},
    "finetune": {"learning_rate": 5e-5, "warmup_steps": 0.05},
}
_FEWEST_UPDATES = 8
"""A fine-tune on little data takes smaller batches, or an epoch might be a single update."""
_TRAINERS_CHECKPOINTING_OPTIONS = {"every_n_layers", "offload"}


def process_layout(settings: Settings, processes: int | None = None) -> tuple[ProcessLayout, Settings]:
    """The layout of this launch, and the settings without `--fsdp`.

    The recipe shards the model itself, so `Trainer` and Accelerate must not see the request for FSDP.
    """
    if processes is None:
        processes = int(os.environ.get("WORLD_SIZE", 1))
        if processes == 1 and (asked := processes_asked_for()) > 1:
            raise QATError(
                f"accelerate was asked for {asked} processes and started one: on CPUs too, launch with "
                "--multi_gpu, or with recipes/accelerate/cpu.yaml."
            )
    training = dict(settings.training)
    flag = str(training.pop("fsdp", False)).lower()
    if flag not in ("true", "yes", "full_shard", "false", "no"):
        raise QATError(f"--fsdp {flag} is not a choice that the recipe has: use true or false.")
    wants_fsdp = [flag not in ("false", "no"), os.environ.pop("ACCELERATE_USE_FSDP", "").lower() == "true"]
    if "fsdp_config" in training:
        raise QATError("--fsdp_config has no effect in the recipe, which shards block by block: drop it.")
    layout = ProcessLayout(processes, settings.options.pipeline_stages, any(wants_fsdp) and processes > 1)
    return layout, replace(settings, training=training)


def device_of(settings: Settings) -> torch.device:
    return torch.device("cpu") if settings.training.get("use_cpu") else default_device()


def has_own_precision(settings: Settings) -> bool:
    """Whether the user or the launcher has chosen the compute dtype."""
    by_launcher = os.environ.get("ACCELERATE_MIXED_PRECISION", "no") != "no"
    return by_launcher or bool(settings.training.keys() & {"bf16", "fp16"})


def training_arguments(
    settings: Settings,
    sequence_length: int,
    layout: ProcessLayout = ONE_PROCESS,
    tokens: int | None = None,
    planned_for: torch.device | None = None,
) -> TrainingArguments:
    """`tokens` is the size of the user's data, once it has been read. `planned_for` is another machine's."""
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
    with _blaming(given, ""):
        arguments = TrainingArguments(
            **{**_defaults(settings, sequence_length, layout, tokens, planned_for), **given, **ours}
        )
    if arguments.n_gpu > 1:  # `open_output` says so
        use_one_gpu(arguments)
    _dry_run(arguments, settings.training)
    check_arguments(arguments)
    if layout.is_split:
        _check_split(arguments, layout)
    _check_what_trainer_checks_late(arguments, settings.options.objective)
    return arguments


def _check_split(arguments: TrainingArguments, layout: ProcessLayout) -> None:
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


def _defaults(
    settings: Settings,
    sequence_length: int,
    layout: ProcessLayout,
    tokens: int | None,
    planned_for: torch.device | None,
) -> dict[str, Any]:
    given = settings.training.keys()
    device = device_of(settings)
    batch_size = max(1, (1024 if (planned_for or device).type == "cpu" else 4096) // sequence_length)
    if tokens is not None and settings.options.objective == "finetune":
        batch_size = min(batch_size, max(1, tokens // (_FEWEST_UPDATES * sequence_length * layout.replicas)))
    saves = given & {"save_steps", "save_total_limit", "load_best_model_at_end"}
    evaluates = given & {"eval_steps", "load_best_model_at_end"}
    defaults = {
        **_DEFAULTS[settings.options.objective],
        "num_train_epochs": 1,
        "per_device_train_batch_size": batch_size,
        "per_device_eval_batch_size": batch_size,
        "logging_steps": 0.1,
        "save_strategy": "steps" if saves else "no",
        "eval_strategy": "steps" if evaluates else "no",
        "logging_nan_inf_filter": False,
        "ddp_find_unused_parameters": False,
        "ddp_timeout": DDP_TIMEOUT_SECONDS,
        "prediction_loss_only": True,
        "remove_unused_columns": False,
        "use_cpu": device.type == "cpu",
        "dataloader_pin_memory": device.type == "cuda",
    }
    if layout.stages > 1:
        # Four for each stage keep a pipeline busy, and each further one quantizes all weights again.
        micro_batches = min(max(batch_size, layout.stages), 4 * layout.stages)
        defaults |= {
            "per_device_train_batch_size": max(1, batch_size // micro_batches),
            "gradient_accumulation_steps": micro_batches,
        }
    if "load_best_model_at_end" in given:  # Trainer needs its saves to fall on evaluations
        interval = settings.training.get("eval_steps") or settings.training.get("save_steps") or 0.25
        defaults |= {"eval_steps": interval, "save_steps": interval}
    if not has_own_precision(settings):
        dtype = fastest_dtype(device)
        defaults |= {"bf16": dtype == torch.bfloat16, "fp16": dtype == torch.float16 and not layout.is_split}
    return defaults


def _dry_run(arguments: TrainingArguments, given: Collection[str]) -> None:
    """Builds the optimizer, the schedule and the data loader for one small layer, to meet their errors."""
    with torch.random.fork_rng([]), warnings.catch_warnings(action="ignore"):
        layer = torch.nn.Linear(1, 1, device="cpu").to(arguments.device)
        with _blaming(given, "optim", "adam_"):
            kind, options = Trainer.get_optimizer_cls_and_kwargs(arguments, layer)
            optimizer = kind(**{"params": layer.parameters(), **options})
        with _blaming(given, "lr_scheduler"):
            steps = arguments.max_steps if arguments.max_steps > 0 else 1000
            warmup = arguments.get_warmup_steps(steps)
            get_scheduler(
                arguments.lr_scheduler_type, optimizer, warmup, steps, arguments.lr_scheduler_kwargs
            )
        with _blaming(given, "dataloader_"):
            DataLoader(
                TensorDataset(layer.weight),
                num_workers=arguments.dataloader_num_workers,
                persistent_workers=arguments.dataloader_persistent_workers,
                multiprocessing_context=arguments.dataloader_multiprocessing_context,
            )
        if recomputing := getattr(arguments, f"{CHECKPOINTING}_kwargs"):
            with _blaming(given, "gradient_checkpointing_", "activation_checkpointing_"):
                options = {
                    key: recomputing[key] for key in recomputing.keys() - _TRAINERS_CHECKPOINTING_OPTIONS
                }
                checkpoint(lambda weight: weight + 1, layer.weight, **options)
        if arguments.torch_compile:
            with _blaming(given, "torch_compile"):
                torch.compile(
                    layer, backend=arguments.torch_compile_backend, mode=arguments.torch_compile_mode
                )


@contextmanager
def _blaming(given: Collection[str], *prefixes: str) -> Iterator[None]:
    """Turns a library's error into one line that names the `given` flags with one of the `prefixes`."""
    try:
        yield
    except Exception as error:  # the libraries raise every kind for a bad value
        suspects = [name for name in given if name.startswith(prefixes)]
        named = [name for name in suspects if name in str(error)]
        flags = ", ".join(f"--{name}" for name in named or suspects if name != "output_dir")
        raise QATError(
            f"{flags or 'The training flags'} cannot work ({first_line(error)}): change or drop that."
        ) from error
