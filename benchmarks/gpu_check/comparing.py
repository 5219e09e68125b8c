"""How far a result lies from the reference's."""

from pathlib import Path

import torch
from torch import Tensor
from transformers import PreTrainedModel

from benchmarks.gpu_check.bench import Figure
from hf_qat import load_packed

TOLERANCE = {"fp32": 1e-4, "bf16": 5e-2, "fp16": 1e-2}
"""For the relative error of a small model's logits, or of a layer's gradients."""


def relative_error(actual: Tensor, expected: Tensor) -> float:
    actual, expected = (each.detach().cpu().double() for each in (actual, expected))
    if actual.shape != expected.shape:
        raise ValueError(f"The shape is {list(actual.shape)}, not {list(expected.shape)}.")
    return float((actual - expected).norm() / expected.norm())


def worst(errors: list[float]) -> float:
    """Unlike `max`, it never passes over a NaN."""
    return float(torch.tensor(errors, dtype=torch.float64).max())


def differing(actual: Tensor, expected: Tensor) -> int:
    return int((actual.cpu() != expected.cpu()).sum())


@torch.no_grad()
def logits_of(model: PreTrainedModel | Path, tokens: Tensor) -> Tensor:
    """A folder is loaded on the CPU, in fp32."""
    loaded = load_packed(model, dtype=torch.float32) if isinstance(model, Path) else model.eval()
    return loaded(input_ids=tokens.to(loaded.device)).logits.float().cpu()


def kl(expected: Tensor, actual: Tensor) -> float:
    expected, actual = expected.double().log_softmax(-1), actual.double().log_softmax(-1)
    return float((expected.exp() * (expected - actual)).sum(-1).mean())


def gain_missed(start: float, reference: float, actual: float, limit: float) -> Figure:
    """For a search, which takes another path on each device: 0 if it got as far, and 1 if nowhere."""
    if not reference < 0.95 * start:
        raise ValueError(f"The reference gains too little to compare with: {start:.3g} to {reference:.3g}.")
    return Figure("Share of the CPU's gain that is missed", (actual - reference) / (start - reference), limit)


def require_on(model: PreTrainedModel, device: torch.device) -> None:
    """A model that stayed on the CPU would agree with the reference, and prove nothing."""
    if model.device != device:
        raise ValueError(f"The model is on {model.device}, not on {device}.")
