"""Names the machine that a time was measured on."""

import platform
from pathlib import Path

import torch

from hf_qat.kernels.device import fastest_dtype


def describe_cpu() -> str:
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    name = next((line.partition(":")[2].strip() for line in lines if line.startswith("model name")), None)
    bf16 = ", native bf16" if fastest_dtype(torch.device("cpu")) == torch.bfloat16 else ""
    vectors = torch.backends.cpu.get_cpu_capability()
    return f"{name or platform.processor()} ({vectors}{bf16}), threads: {torch.get_num_threads()}"
