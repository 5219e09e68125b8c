"""Grouped products against a loop over the experts, on the same device."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor

from benchmarks.gpu_check.bench import DTYPES, Bench, Checks, Figure
from benchmarks.gpu_check.comparing import TOLERANCE, relative_error, worst
from benchmarks.gpu_check.models import load_for_qat, small_model
from hf_qat import load_packed
from hf_qat.kernels.device import computing_in, fastest_dtype
from hf_qat.layers import grouped
from hf_qat.layers.experts import find_experts

_EXPERTS = 6
_TRAINED: dict[str, dict[str, Any]] = {
    "full": {},
    "lora": {"train_mode": "lora", "symmetric": False},
    "scales": {"train_mode": "scales", "grid": "iq4_nl"},
}
_PACKED: dict[str, dict[str, Any]] = {
    "INT4": {"symmetric": False},
    "INT8": {"bits": 8},
    "NVFP4": {"grid": "nvfp4"},
}


def checks(bench: Bench) -> Checks:
    return {
        **{f"training, {name}": partial(_training, bench, each) for name, each in _TRAINED.items()},
        **{f"packed, {name}": partial(_packed, bench, each) for name, each in _PACKED.items()},
    }


def _training(bench: Bench, settings: dict[str, Any]) -> Iterator[Figure]:
    model = load_for_qat(small_model(bench, "mixtral", num_local_experts=_EXPERTS), bench.device, **settings)
    experts, dtype = next(iter(find_experts(model).values())), fastest_dtype(bench.device)
    learned = [each for each in experts.parameters() if each.requires_grad]
    for parameter in learned:  # a low-rank update starts at zero, and so would some gradients
        parameter.detach().add_(0.01 * torch.randn_like(parameter))
    hidden, chosen, weights = _routing(bench, 40, model.config.hidden_size, torch.float32)

    def run() -> list[Tensor]:
        with computing_in(dtype, bench.device):
            outputs = experts(hidden.requires_grad_(), chosen, weights)
        own, *others = torch.autograd.grad(outputs.square().sum(), [hidden, *learned])
        return [outputs, own, torch.cat([each.flatten() for each in others])]

    with patch.object(grouped, "grouped_mm", wraps=grouped.grouped_mm) as product:
        figure = _compared("Worst error of the outputs and gradients", bench, run, TOLERANCE["bf16"] / 2)
    yield figure
    yield Figure("Runs that miss the grouped product", int(not product.called), 0)


def _packed(bench: Bench, settings: dict[str, Any]) -> Iterator[Figure]:
    source, folder = small_model(bench, "mixtral", num_local_experts=_EXPERTS), bench.new_folder()
    load_for_qat(source, **settings).save_pretrained(folder)
    for precision, dtype in DTYPES.items():
        model = load_packed(folder, dtype=dtype, device_map=bench.device)
        experts = next(iter(find_experts(model).values()))
        given = [_routing(bench, tokens, model.config.hidden_size, dtype) for tokens in (1, 40)]
        with torch.no_grad():
            run = partial(lambda experts, given: [experts(*each) for each in given], experts, given)
            figure = _compared(f"Worst error in {precision}", bench, run, TOLERANCE[precision] / 2)
        yield figure


def _routing(bench: Bench, tokens: int, width: int, dtype: torch.dtype) -> tuple[Tensor, Tensor, Tensor]:
    """The first expert gets no token, and one choice is of no expert."""
    torch.manual_seed(0)
    chosen = 1 + torch.rand(tokens, _EXPERTS - 1).topk(2).indices
    chosen[0, 0] = _EXPERTS
    hidden, weights = (torch.randn(tokens, size).to(bench.device, dtype) for size in (width, 2))
    return hidden, chosen.to(bench.device), weights


def _compared(measure: str, bench: Bench, run: Callable[[], list[Tensor]], limit: float) -> Figure:
    with patch.object(grouped, "GROUPING_DEVICES", set()):
        expected = run()
    with patch.object(grouped, "GROUPING_DEVICES", {bench.device.type}):
        return Figure(measure, worst(list(map(relative_error, run(), expected))), limit)
