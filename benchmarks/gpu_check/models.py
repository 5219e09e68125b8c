"""Models with random weights, and data for them."""

import json
from pathlib import Path
from typing import Any

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from torch import Tensor
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    PreTrainedModel,
    PreTrainedTokenizerFast,
    TrainingArguments,
)

from benchmarks.gpu_check.bench import CPU, Bench
from benchmarks.shapes import CEREBRAS_1_3B, LLAMA_8B, QWEN3_30B_A3B
from hf_qat import QATConfig

ROW_LENGTH = 64
_SHAPES = {
    "1.3B": ("gpt2", CEREBRAS_1_3B),
    "8B": ("llama", LLAMA_8B),
    "30B-A3B": ("qwen3_moe", QWEN3_30B_A3B),
}
_TOKENS = {"bos_token_id": 0, "eos_token_id": 0, "pad_token_id": None}


def small_model(bench: Bench, architecture: str = "llama", **changes: Any) -> Path:
    """On a GPU, the least that is wide enough for the fused kernels. It is the same model at every call."""
    width = 32 if bench.is_tiny else 256
    shape = {
        "hidden_size": width,
        "vocab_size": _vocabulary(bench),
        "num_hidden_layers": 1 if bench.is_tiny else 2,
        "num_attention_heads": 4,
        "max_position_embeddings": 8 * ROW_LENGTH,
        "initializer_range": 0.8 / width**0.5,
    }
    if architecture != "gpt2":
        shape |= {"intermediate_size": 2 * width, "num_key_value_heads": 2}
    if architecture == "mixtral":  # were there a choice of experts, a rounding error could change it
        shape |= {"intermediate_size": width, "num_local_experts": 2, "num_experts_per_tok": 2}
    return _saved(bench, CPU, torch.float32, architecture, {**shape, **changes})


def of_shape(bench: Bench, name: str, blocks: int | None = None, **changes: Any) -> Path:
    """A model with the shape of a real one, or with its first `blocks`."""
    architecture, shape = _SHAPES[name]
    if bench.is_tiny:
        return small_model(bench, architecture.replace("qwen3_moe", "mixtral"))
    if blocks is not None:
        changes["n_layer" if architecture == "gpt2" else "num_hidden_layers"] = blocks
    return _saved(bench, bench.device, torch.bfloat16, architecture, {**shape, **changes})


def load_float(
    folder: Path, device: torch.device = CPU, dtype: torch.dtype = torch.float32
) -> PreTrainedModel:
    return AutoModelForCausalLM.from_pretrained(folder, dtype=dtype, device_map=device)


def load_for_qat(folder: Path, device: torch.device = CPU, **settings: Any) -> PreTrainedModel:
    config = QATConfig(**settings)
    return AutoModelForCausalLM.from_pretrained(folder, quantization_config=config, device_map=device)


def random_tokens(bench: Bench, rows: int, length: int = ROW_LENGTH, seed: int = 0) -> Tensor:
    return torch.randint(1, _vocabulary(bench), (rows, length), generator=torch.Generator().manual_seed(seed))


def train_file(bench: Bench, tokens: Tensor) -> Path:
    file = bench.new_folder() / "rows.jsonl"
    file.write_text("".join(json.dumps({"input_ids": row}) + "\n" for row in tokens.tolist()))
    return file


def training_arguments(
    bench: Bench, device: torch.device, precision: str, **changes: Any
) -> TrainingArguments:
    settings = {
        "use_cpu": device == CPU,
        "dataloader_pin_memory": device.type == "cuda",
        "bf16": precision == "bf16",
        "fp16": precision == "fp16",
        "per_device_train_batch_size": 2,
        "save_strategy": "no",
        "report_to": "none",
        "disable_tqdm": True,
    }
    return TrainingArguments(str(bench.new_folder()), **{**settings, **changes})


def _vocabulary(bench: Bench) -> int:
    return 257 if bench.is_tiny else 4096


def _saved(
    bench: Bench, device: torch.device, dtype: torch.dtype, architecture: str, shape: dict[str, Any]
) -> Path:
    torch.manual_seed(0)
    folder, config = bench.new_folder(), AutoConfig.for_model(architecture, **shape, **_TOKENS)
    with device:
        model = AutoModelForCausalLM.from_config(config, dtype=dtype)
    for parameter in model.parameters():
        if parameter.ndim == 1:  # zeros and ones would hide a lost bias or norm
            parameter.detach().add_(0.1 * torch.randn_like(parameter))
        parameter.detach().copy_(parameter.half())  # the frozen modes load it so, and must get the same model
    model.save_pretrained(folder)
    byte_tokenizer(_vocabulary(bench)).save_pretrained(folder)
    return folder


def byte_tokenizer(size: int) -> PreTrainedTokenizerFast:
    symbols = ["<end>", *sorted(pre_tokenizers.ByteLevel.alphabet())]
    symbols += [f"unused{index}" for index in range(len(symbols), size)]
    core = Tokenizer(models.BPE({symbol: index for index, symbol in enumerate(symbols)}, []))
    core.pre_tokenizer, core.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    return PreTrainedTokenizerFast(tokenizer_object=core, bos_token="<end>", eos_token="<end>")
