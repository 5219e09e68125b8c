"""A model so small that a million tokens train in minutes on a CPU, and text that it wrote."""

import json
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor
from transformers import PreTrainedModel

from benchmarks.gpu_check.models import byte_tokenizer
from benchmarks.quality.scoring import mean_kl
from hf_qat.data.openings import FREE
from hf_qat.data.sampler import Sampler
from hf_qat.integrations.transformers.load import load_float
from hf_qat.serialization.atomic import atomic_file

LENGTH = 128
_MODEL, _VOCABULARY = "EleutherAI/pythia-14m", 8192
_SEQUENCES_AT_ONCE = 256
_SCORING_SEED, _SCORED_SEQUENCES = 1, 512


def proxy_folder(cache: Path) -> Path:
    """The model with only its first tokens, since the whole head would take most of the time."""
    if not (folder := cache / "proxy").is_dir():
        model = load_float(_MODEL)
        model.resize_token_embeddings(_VOCABULARY)
        model.save_pretrained(folder)
        byte_tokenizer(_VOCABULARY).save_pretrained(folder)
    return folder


def write_training_file(cache: Path, tokens: int, file: Path) -> None:
    """With room for the sequences that the recipe holds out."""
    sequences = _written(cache, tokens // LENGTH + _SEQUENCES_AT_ONCE, seed=0)
    with file.open("w") as lines:
        lines.writelines(json.dumps({"input_ids": each.tolist()}) + "\n" for each in sequences)


def proxy_kl(cache: Path, model: PreTrainedModel) -> float:
    rows = _written(cache, _SCORED_SEQUENCES, _SCORING_SEED)[:, :-1]
    return mean_kl(load_float(str(proxy_folder(cache))), model, rows.split(4))


def _written(cache: Path, count: int, seed: int) -> Tensor:
    """One sequence in six opens a document, and the others a random token."""
    file = cache / f"text-{seed}.safetensors"
    known = load_file(file)["tokens"] if file.is_file() else torch.empty(0, LENGTH, dtype=torch.long)
    if len(known) < count:
        prompts = torch.full((count, LENGTH), FREE)
        prompts[:, 0] = torch.randint(_VOCABULARY, (count,), generator=torch.Generator().manual_seed(seed))
        prompts[::6, 0] = 0
        sampler = Sampler(load_float(str(proxy_folder(cache))), prompts, seed)
        missing = torch.arange(len(known), count).split(_SEQUENCES_AT_ONCE)
        known = torch.cat([known, *(sampler(indices, "")[0] for indices in missing)])
        with atomic_file(file, "--cache") as draft:
            save_file({"tokens": known}, draft)
    return known[:count]
