"""The peak memory and the time of each export, in a process of its own. Linux only."""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch
from torch import Tensor
from transformers import AutoTokenizer, GPT2Config, GPT2LMHeadModel

from benchmarks.machine import describe_cpu
from benchmarks.quality.cases import GPT2
from hf_qat import QATConfig
from hf_qat.layers.base import oriented
from hf_qat.layers.plan import make_plan
from hf_qat.layers.summary import megabytes
from hf_qat.serialization.manifest import MANIFEST_KEY, PACKED_METHOD, Manifest
from hf_qat.serialization.tensors import expected_shapes
from hf_qat.targets.table import EXPORTS
from hf_qat.targets.tensor_file import write_tensors

# getrusage would count the memory of the parent that the process was forked from.
_PROGRAM = "from hf_qat.cli import main; main(); print(open('/proc/self/status').read())"


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.export.memory", description=__doc__)
    parser.add_argument("model", nargs="?", help="by default, random codes in Cerebras-GPT-1.3B's shape")
    parser.add_argument("--targets", nargs="+", choices=EXPORTS, default=list(EXPORTS))
    arguments = parser.parse_args()
    print(f"{describe_cpu()}\n\n| Target | Size | Peak memory | Seconds |\n|---|--:|--:|--:|")
    with tempfile.TemporaryDirectory() as scratch:
        model = arguments.model or str(_random_model(Path(scratch)))
        for target in arguments.targets:
            _measure(model, target)


def _measure(model: str, target: str) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        command = ["export", model, "--target", target, "--output", str(Path(scratch, "out"))]
        start = time.perf_counter()
        status = subprocess.check_output([sys.executable, "-c", _PROGRAM, *command], text=True)
        seconds = time.perf_counter() - start
        size = sum(file.stat().st_size for file in Path(scratch).rglob("*") if file.is_file())
    peak = int(status.partition("VmHWM:")[2].split()[0]) / 2**20
    print(f"| {target} | {megabytes(size)} | {peak:.2f} GiB | {seconds:.0f} |", flush=True)


def _random_model(folder: Path) -> Path:
    """Written packed, because the float model would take 5 GB."""
    config = GPT2Config(n_layer=24, n_embd=2048, n_head=16, n_positions=2048, activation_function="gelu")
    config.architectures = [GPT2LMHeadModel.__name__]
    with torch.device("meta"):
        model = GPT2LMHeadModel(config)
    plan = make_plan(model, QATConfig(group_size=32, embedding_bits=8))
    manifest = Manifest("packed", plan.schemes, plan.tied_to, plan.left_in_float, "float32", None)
    tensors: dict[str, Tensor] = {}
    for name, parameter in model.named_parameters():
        if (layer := name.removesuffix(".weight")) not in plan.schemes:
            tensors[name] = parameter
        else:
            rows, width = oriented(model.get_submodule(layer), parameter).shape
            shapes = expected_shapes(parameter.shape, (rows, width), plan.schemes[layer], manifest, {})
            dtypes = {"weight": torch.int32, "weight_scale": torch.float16}
            leaves = {leaf: torch.empty(shapes[leaf], dtype=dtypes[leaf], device="meta") for leaf in dtypes}
            leaves["weight_shape"] = torch.tensor([rows, width])
            tensors |= {f"{layer}.{leaf}": tensor for leaf, tensor in leaves.items()}
    specs = {name: (tensor.dtype, tuple(tensor.shape)) for name, tensor in tensors.items()}
    write_tensors(folder / "model.safetensors", specs, ((n, _filled(t)) for n, t in tensors.items()), {})
    quantization = {"quant_method": PACKED_METHOD, MANIFEST_KEY: manifest.to_dict()}
    (folder / "config.json").write_text(json.dumps({**config.to_dict(), "quantization_config": quantization}))
    AutoTokenizer.from_pretrained(GPT2).save_pretrained(folder)
    return folder


def _filled(tensor: Tensor) -> Tensor:
    if not tensor.is_meta:
        return tensor
    if tensor.is_floating_point():
        return torch.empty(tensor.shape).uniform_(0.001, 0.01).bfloat16().to(tensor.dtype)
    return torch.randint(-(2**31), 2**31, tensor.shape, dtype=tensor.dtype)


if __name__ == "__main__":
    main()
