"""Builds from the training flags, around one small layer, what `Trainer` builds only after calibration."""

import warnings
from collections.abc import Collection, Iterator
from contextlib import contextmanager

import torch
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, TensorDataset
from transformers import Trainer, TrainingArguments, get_scheduler

from hf_qat.errors import QATError, first_line

_TRAINERS_OWN = {"every_n_layers", "offload"}
"""The keys among the options of checkpointing that do not go to torch."""


@contextmanager
def blaming(given: Collection[str], *prefixes: str) -> Iterator[None]:
    """A library's error becomes one line, with those of the `given` flags that start with a prefix."""
    try:
        yield
    except Exception as error:  # the libraries raise every kind for a bad value
        suspects = [name for name in given if name.startswith(prefixes)]
        named = [name for name in suspects if name in str(error)]
        flags = ", ".join(f"--{name}" for name in named or suspects if name != "output_dir")
        raise QATError(
            f"{flags or 'The training flags'} cannot work ({first_line(error)}): change or drop that."
        ) from error


def rehearse(arguments: TrainingArguments, given: Collection[str]) -> None:
    with torch.random.fork_rng([]), warnings.catch_warnings(action="ignore"):
        layer = torch.nn.Linear(1, 1, device="cpu").to(arguments.device)
        with blaming(given, "optim", "adam_"):
            kind, options = Trainer.get_optimizer_cls_and_kwargs(arguments, layer)
            optimizer = kind(**{"params": layer.parameters(), **options})
        with blaming(given, "lr_scheduler"):
            steps = arguments.max_steps if arguments.max_steps > 0 else 1000
            warmup = arguments.get_warmup_steps(steps)
            get_scheduler(
                arguments.lr_scheduler_type, optimizer, warmup, steps, arguments.lr_scheduler_kwargs
            )
        with blaming(given, "dataloader_"):
            DataLoader(
                TensorDataset(layer.weight),
                num_workers=arguments.dataloader_num_workers,
                persistent_workers=arguments.dataloader_persistent_workers,
                multiprocessing_context=getattr(arguments, "dataloader_multiprocessing_context", None),
            )
        if recomputing := getattr(arguments, "gradient_checkpointing_kwargs", None):
            with blaming(given, "gradient_checkpointing_", "activation_checkpointing_"):
                options = {key: recomputing[key] for key in recomputing.keys() - _TRAINERS_OWN}
                checkpoint(lambda weight: weight + 1, layer.weight, **options)
        if arguments.torch_compile:
            with blaming(given, "torch_compile"):
                torch.compile(
                    layer, backend=arguments.torch_compile_backend, mode=arguments.torch_compile_mode
                )
