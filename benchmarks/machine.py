"""Names the machine that a time was measured on."""

import platform
from pathlib import Path

import torch

from hf_qat.kernels.device import fastest_dtype


def describe_cpu() -> str:
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    fields = {key.strip(): value.strip() for key, _, value in (line.partition(":") for line in lines)}
    name = fields.get("model name") or platform.processor()
    # Virtual machines give one name to processors of several generations.
    if {"cpu family", "model"} <= fields.keys():
        name += f", family {fields['cpu family']} model {fields['model']}"
    bf16 = ", native bf16" if fastest_dtype(torch.device("cpu")) == torch.bfloat16 else ""
    vectors = torch.backends.cpu.get_cpu_capability()
    return f"{name} ({vectors}{bf16}), threads: {torch.get_num_threads()}"
