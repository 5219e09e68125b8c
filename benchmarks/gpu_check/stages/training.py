"""One `train_mode` in each precision: a step's gradients, and a short run of `QATTrainer`."""

from collections import defaultdict
from collections.abc import Iterator
from functools import cache, partial
from pathlib import Path

import torch
from torch import Tensor
from transformers import PreTrainedModel

from benchmarks.gpu_check.bench import CPU, DTYPES, Bench, Checks, Figure, as_reference
from benchmarks.gpu_check.comparing import (
    TOLERANCE,
    gain_missed,
    kl,
    logits_of,
    relative_error,
    require_on,
    worst,
)
from benchmarks.gpu_check.models import (
    load_float,
    load_for_qat,
    random_tokens,
    small_model,
    training_arguments,
)
from hf_qat import QATTrainer, QuantizerPlugin
from hf_qat.training.arguments import CHECKPOINTING

_GRADIENT_TOLERANCE = {"fp32": 2e-3, "bf16": 0.1, "fp16": 0.02}
_LOSS_SCALE = 1024
"""Small gradients would vanish in fp16 without one."""


def checks(bench: Bench, mode: str) -> Checks:
    return {
        f"{name}, {precision}": partial(check, bench, mode, precision)
        for precision in DTYPES
        for name, check in (("gradients", _step), ("QATTrainer", _run))
    }


def _step(bench: Bench, mode: str, precision: str) -> Iterator[Figure]:
    model = load_for_qat(small_model(bench), train_mode=mode, embedding_bits=4)
    for parameter in model.parameters():
        if parameter.requires_grad:  # a low-rank update starts at zero, and so would some gradients
            parameter.detach().add_(0.01 * torch.randn_like(parameter))
    tokens = random_tokens(bench, 4)

    def gradients(precision: str) -> dict[str, Tensor]:
        """By the kind of parameter, so that the weights' do not drown the scales'."""
        with bench.autocast(precision):
            loss = model(input_ids=tokens.to(model.device), labels=tokens.to(model.device)).loss
        (_LOSS_SCALE * loss).backward()
        kinds = defaultdict(list)
        for name, parameter in model.named_parameters():
            if parameter.requires_grad:
                kinds[name.rpartition(".")[2], parameter.ndim].append(parameter.grad.flatten().cpu())
        model.zero_grad()
        return {str(kind): torch.cat(parts) for kind, parts in kinds.items()}

    with as_reference():
        expected = gradients("fp32")
    model.to(bench.device)
    errors = [relative_error(actual, expected[kind]) for kind, actual in gradients(precision).items()]
    yield Figure("Worst error of a kind of parameter", worst(errors), _GRADIENT_TOLERANCE[precision])


def _run(bench: Bench, mode: str, precision: str) -> Iterator[Figure]:
    expected, start, reference = _reference(bench, mode)
    model, folder = _trained(bench, mode, bench.device, precision)
    saved = logits_of(folder, _rows(bench))
    # fp16 skips its first steps if their scaled gradients overflow.
    yield gain_missed(start, reference, kl(expected, saved), 0.5 if precision == "fp16" else 0.25)
    error = relative_error(saved, logits_of(model, _rows(bench)))
    yield Figure("Error of the saved model against the trained one", error, TOLERANCE["fp32"])


@cache
def _reference(bench: Bench, mode: str) -> tuple[Tensor, float, float]:
    """The float model's logits, and the KL from them before and after training."""
    source, rows = small_model(bench), _rows(bench)
    with as_reference():
        expected = logits_of(load_float(source), rows)
        models = load_for_qat(source, train_mode=mode), _trained(bench, mode, CPU, "fp32")[0]
        start, reached = (kl(expected, logits_of(model, rows)) for model in models)
    return expected, start, reached


def _trained(bench: Bench, mode: str, device: torch.device, precision: str) -> tuple[PreTrainedModel, Path]:
    """Micro-batches share their quantized weights unless there is checkpointing, so both are tried."""
    model = load_for_qat(small_model(bench), train_mode=mode)
    steps = {"max_steps": 8, "gradient_accumulation_steps": 2, "learning_rate": 2e-4}
    steps[CHECKPOINTING] = precision == "fp16"
    trainer = QATTrainer(
        model,
        training_arguments(bench, device, precision, **steps),
        train_dataset=[{"input_ids": row} for row in _rows(bench)],
        callbacks=[QuantizerPlugin(calibration_tokens=0, scale_learning_rate=3e-3)],
    )
    trainer.train()
    require_on(model, device)
    trainer.save_model(str(folder := bench.new_folder()))
    return trainer.accelerator.unwrap_model(model, keep_fp32_wrapper=False), folder


def _rows(bench: Bench) -> Tensor:
    return random_tokens(bench, 4)
