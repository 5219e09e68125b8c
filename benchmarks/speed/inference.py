"""Decoding speed and memory of a packed model of 1.3B parameters, against the same model in float."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from transformers import AutoModelForCausalLM, GPT2LMHeadModel

from benchmarks.quality.peers import as_linears
from benchmarks.speed.large import float_folder, packed_folder
from benchmarks.speed.measuring import DEVICE, Figure, held_bytes, in_fresh_process, peak_bytes, seconds_each
from hf_qat import load_packed
from hf_qat.kernels.device import fastest_dtype
from hf_qat.serialization.folder import weight_bytes

_DECODED_TOKENS = 16


def decoding_figures() -> Iterator[Figure]:
    models = {"packed": _packed(), "bf16": _float(torch.bfloat16), "torchao's INT4": _with_torchao()}
    seconds = seconds_each({name: partial(_decode, model) for name, model in models.items()}, 7)
    for name in list(models)[1:]:
        yield Figure(f"Packed decoding's speed against {name}", f"{seconds[name] / seconds['packed']:.2f}x")


def prompt_figures() -> Iterator[Figure]:
    dtype, prompt = fastest_dtype(DEVICE), torch.randint(50_000, (1, 512), device=DEVICE)
    models = {"packed": _packed(), "float": _float(dtype)}
    runs: dict[str, Callable[[], object]] = {
        name: partial(model, prompt, logits_to_keep=1) for name, model in models.items()
    }
    with torch.no_grad():
        seconds = seconds_each(runs, 7)
    name = str(dtype).removeprefix("torch.")
    yield Figure(
        f"A packed 512-token prompt's speed against {name}, the faster float",
        f"{seconds['float'] / seconds['packed']:.2f}x",
    )


def packed_memory_figures() -> Iterator[Figure]:
    size = weight_bytes(packed_folder())
    held, peak = in_fresh_process(_added_by_packed_model)
    yield Figure("1.3B from fp32 with `--embedding_bits 4`", f"{size / 2**20:.1f} MiB")
    yield Figure("Memory that the packed model adds, against its files", f"{held / size:.2f}x")
    yield Figure(
        "Memory that the packed model adds at its peak, loading included, against its files",
        f"{peak / size:.2f}x",
    )


def _added_by_packed_model() -> tuple[int, int]:
    _decode(
        GPT2LMHeadModel(GPT2LMHeadModel.config_class(n_layer=1, n_embd=12)).eval()
    )  # imports are not the model
    before = held_bytes()
    model = _packed()
    _decode(model)
    return held_bytes() - before, peak_bytes() - before


def _decode(model: Any) -> None:
    first = torch.ones(1, 1, dtype=torch.long, device=model.device)
    length = {"min_new_tokens": _DECODED_TOKENS, "max_new_tokens": _DECODED_TOKENS}
    model.generate(first, attention_mask=first, do_sample=False, pad_token_id=0, **length)


def _packed() -> Any:
    return load_packed(packed_folder(), dtype=torch.bfloat16, device_map=DEVICE)


def _float(dtype: torch.dtype) -> Any:
    return AutoModelForCausalLM.from_pretrained(float_folder(), dtype=dtype, device_map=DEVICE)


def _with_torchao() -> Any:
    from torchao.quantization import Int4WeightOnlyConfig, quantize_

    model = _float(torch.bfloat16)
    model.resize_token_embeddings(pad_to_multiple_of=16, mean_resizing=False)  # or it cannot pack the head
    as_linears(model)
    if DEVICE.type == "cuda":
        config = Int4WeightOnlyConfig(128, int4_packing_format="tile_packed_to_4d")
    else:
        from torchao.prototype.quantization.int4 import PrototypeInt4WeightOnlyConfig

        config = PrototypeInt4WeightOnlyConfig(128)
    quantize_(model.to(DEVICE, torch.bfloat16), config)
    return model
