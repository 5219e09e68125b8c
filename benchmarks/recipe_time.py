"""Times a cold run of the recipe in fp32 training steps of 1,024 tokens: `python -m benchmarks.recipe_time`.

Any arguments are a command to time in place of `make run`.
"""

import os
import statistics
import subprocess
import sys
import tempfile
import time

import torch
from transformers import AutoModelForCausalLM

from benchmarks.machine import describe_cpu
from benchmarks.quality.cases import SMOL


def float_step_seconds(steps: int = 3) -> float:
    model = AutoModelForCausalLM.from_pretrained(SMOL, dtype=torch.float32).train()
    optimizer = torch.optim.AdamW(model.parameters(), 1e-5, fused=True)
    rows, times = torch.randint(model.config.vocab_size, (2, 512)), []
    for _ in range(1 + steps):
        start = time.perf_counter()
        model(input_ids=rows, labels=rows, use_cache=False).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        times.append(time.perf_counter() - start)
    return statistics.median(times[1:])


def main() -> None:
    step = float_step_seconds()
    with tempfile.TemporaryDirectory() as cache:
        start = time.perf_counter()
        environment = {**os.environ, "HF_QAT_CACHE": cache, "CUDA_VISIBLE_DEVICES": ""}
        subprocess.run(sys.argv[1:] or ["make", "run"], check=True, env=environment)
        seconds = time.perf_counter() - start
    print(f"{describe_cpu()}: {seconds:.0f} s, or {seconds / step:.0f} float steps of {step:.2f} s.")


if __name__ == "__main__":
    main()
