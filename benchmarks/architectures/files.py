"""Compares a saved model's files with its source's, by their names and contents alone."""

import json
import math
import re
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, models
from torch import Tensor
from transformers import PreTrainedTokenizerFast

from benchmarks.architectures.configs import VOCABULARY

_WEIGHTS = "model.safetensors"
_REWRITTEN = (_WEIGHTS, "config.json", "generation_config.json")
_UNMODELLED = "mtp.probe.weight"
_PACKING = ("weight_scale", "weight_shape", "weight_zero_point")


def add_extras(source: Path) -> None:
    """Adds what published models often have: side files, and a tensor that no module reads."""
    tensors = {key: each.clone() for key, each in load_file(source / _WEIGHTS).items()}
    save_file({**tensors, _UNMODELLED: torch.randn(8, 8)}, source / _WEIGHTS, {"format": "pt"})
    words = models.WordLevel({str(index): index for index in range(VOCABULARY)}, unk_token="0")
    PreTrainedTokenizerFast(
        tokenizer_object=Tokenizer(words), chat_template="{{ messages }}"
    ).save_pretrained(source)
    (source / "preprocessor_config.json").write_text(json.dumps({"do_resize": True}), encoding="utf-8")
    (source / "LICENSE").write_text("The terms.\n", encoding="utf-8")


def lost_side_files(source: Path, saved: Path) -> list[str]:
    files = [file for file in sorted(source.iterdir()) if file.name not in _REWRITTEN]
    return [
        file.name
        for file in files
        if not (saved / file.name).is_file() or (saved / file.name).read_bytes() != file.read_bytes()
    ]


def regrouped_tensors(source: Path, saved: Path) -> list[str]:
    """The kinds of the source's tensors that are saved as the layers into which loading cuts or joins them.

    Raises if any other tensor lacks its name, or if the numbers do not add up.
    """
    theirs, ours = load_file(source / _WEIGHTS), load_file(saved / _WEIGHTS)
    if not (_UNMODELLED in ours and torch.equal(ours[_UNMODELLED], theirs[_UNMODELLED])):
        raise AssertionError("A tensor that the class does not model is lost")
    sizes = _float_sizes(ours)
    gone, new = sorted(theirs.keys() - sizes.keys()), sorted(sizes.keys() - theirs.keys())
    if sum(theirs[key].numel() for key in gone) != sum(sizes[key] for key in new):
        raise AssertionError(f"Tensors are lost or added, such as {[*gone, *new][0]}")
    shapes = {theirs[key].shape for key in gone}
    if moved := [key for key in new if key in ours and ours[key].shape in shapes]:
        raise AssertionError(f"{moved[0]} has a name that the source lacks")
    return sorted({re.sub(r"\.(weight|bias)$", "", key).rpartition(".")[2] for key in gone})


def _float_sizes(tensors: dict[str, Tensor]) -> dict[str, int]:
    sizes = {}
    for key, tensor in tensors.items():
        if not key.endswith(_PACKING):
            key = key.removesuffix("_packed")
            sizes[key] = (
                math.prod(tensors[f"{key}_shape"].tolist()) if f"{key}_shape" in tensors else tensor.numel()
            )
    return sizes
