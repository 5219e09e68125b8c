"""Saved models on the device, against the model that was saved, on the CPU."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel

from benchmarks.gpu_check.bench import DTYPES, Bench, Checks, Figure, as_reference
from benchmarks.gpu_check.comparing import TOLERANCE, logits_of, relative_error, require_on, worst
from benchmarks.gpu_check.models import load_float, load_for_qat, random_tokens, small_model
from hf_qat import load_packed

_CASES: dict[str, tuple[str, dict[str, Any]]] = {
    "llama": ("llama", {}),
    "llama, 3 bits, 8-bit head": ("llama", {"bits": 3, "embedding_bits": 8}),
    "llama, W8A8": ("llama", {"bits": 8, "activations": "int8"}),
    "gpt2, asymmetric, tied": ("gpt2", {"group_size": 32, "symmetric": False, "embedding_bits": 4}),
    "mixtral": ("mixtral", {}),
}
_DECODED = 4


def checks(bench: Bench) -> Checks:
    return {name: partial(_loaded, bench, *case) for name, case in _CASES.items()}


def _loaded(bench: Bench, architecture: str, settings: dict[str, Any]) -> Iterator[Figure]:
    model = load_for_qat(small_model(bench, architecture), **settings)
    model.save_pretrained(folder := bench.new_folder())
    tokens = random_tokens(bench, 2, 24)
    with as_reference():
        expected = logits_of(model, tokens)

    def compared(measure: str, loaded: PreTrainedModel, precision: str) -> Figure:
        require_on(loaded, bench.device)
        whole, decoded = logits_of(loaded, tokens), _decoded(loaded, tokens)
        errors = [relative_error(whole, expected), relative_error(decoded, expected[:, -_DECODED - 1 : -1])]
        # The smallest error in an activation can change its code.
        return Figure(measure, worst(errors), 0.08 if "activations" in settings else TOLERANCE[precision])

    for precision, dtype in DTYPES.items():
        loaded = load_packed(folder, dtype=dtype, device_map=bench.device)
        yield compared(f"Error of load_packed in {precision}", loaded, precision)
    loaded = load_packed(folder, device_map=bench.device)
    yield compared("Error of load_packed by default", loaded, "bf16")
    loaded.save_pretrained(again := bench.new_folder())
    yield Figure(
        "Error once saved again", relative_error(logits_of(again, tokens), logits_of(folder, tokens)), 0
    )
    yield compared("Error once moved from the CPU", load_packed(folder).to(bench.device), "bf16")
    yield compared("Error of from_pretrained", load_float(folder, bench.device), "fp32")


def _decoded(model: PreTrainedModel, tokens: Tensor) -> Tensor:
    """The logits that `generate` finds for the last tokens, when it is made to choose them."""
    prompt = tokens[:, :-_DECODED].to(model.device)
    written = model.generate(
        prompt,
        attention_mask=torch.ones_like(prompt),
        prefix_allowed_tokens_fn=lambda row, so_far: [int(tokens[row, len(so_far)])],
        max_new_tokens=_DECODED,
        do_sample=False,
        pad_token_id=0,
        output_logits=True,
        return_dict_in_generate=True,
    )
    return torch.stack(written.logits, 1)
