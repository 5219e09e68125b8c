"""The command that makes a run's model again, as its card and its manifest record it."""

import shlex
from typing import Any

import torch

from hf_qat.formats.public import Public
from hf_qat.recipe.arguments import CHECKPOINTING
from hf_qat.recipe.setting_up import Preparation
from hf_qat.training.arguments import compute_dtype


def repeatable_settings(prepared: Preparation, is_float: bool) -> dict[str, Any]:
    """The user's settings, with all that the run chose by the clock, the memory or the device.

    A run that is given these records the same ones. Local paths are cut to their last part.
    """
    settings, source = prepared.settings, prepared.model.source
    options, training = settings.options, settings.training
    unused = {"max_minutes", *(() if options.has_data else options.reading_flags())}
    given = {name: value for name, value in settings.deciding().items() if name not in unused}
    precision = {torch.bfloat16: {"bf16": True}, torch.float16: {"fp16": True}}
    chosen = {
        "objective": options.objective,
        "train_tokens": prepared.output.progress["tokens"],  # None for all of the data
        "train_mode": None if is_float else settings.quantization.train_mode,
        "optim": training["optim"],
        "per_device_train_batch_size": training["per_device_train_batch_size"],
        "gradient_accumulation_steps": training["gradient_accumulation_steps"],
        "gradient_checkpointing": training[CHECKPOINTING] or None,
        **precision.get(compute_dtype(prepared.arguments), {"bf16": False}),
        "fsdp": "true" if prepared.layout.is_sharded else None,
        "seed": prepared.arguments.seed,
        "model_revision": source.revision,  # a branch moves on
    }
    if source.manifest is None and (ancestor := source.ancestor) and ancestor.revision:
        # A folder in the Hub's cache has only a commit for its last part.
        chosen |= {"model_name_or_path": ancestor.name, "model_revision": ancestor.revision}
        chosen["subfolder"] = ancestor.subfolder or None
    if given.get("delimiter") == "\t":  # a pasted tab does not reach the shell
        chosen["delimiter"] = "tab"
    return Public(given | {name: value for name, value in chosen.items() if value is not None}).settings


def launch_command(prepared: Preparation, script: str) -> str:
    """The script, after its launcher if there were several processes: their number decides the batches."""
    if (processes := prepared.layout.processes) == 1:
        return script
    program = shlex.quote(Public({}).name(script)) if script.endswith(".py") else f"--no_python {script}"
    return f"accelerate launch --multi_gpu --num_processes {processes} {program}"


def hardware(prepared: Preparation) -> str:
    """What else the last bits of the weights depend on."""
    device = prepared.arguments.device
    if device.type == "cpu":
        return f"a CPU with {torch.get_num_threads()} thread(s) and torch {torch.__version__}"
    name = torch.cuda.get_device_name(device) if device.type == "cuda" else device.type
    return f"{name} with torch {torch.__version__}"
