"""Times `calibrate` on a saved model: `python block_time.py FOLDER TOKENS`, which prints the seconds last.

It uses only public names, so that it also runs on the first release. Under torchrun the ranks share the work.
"""

import os
import sys
import time

import torch
from transformers import AutoModelForCausalLM

from hf_qat import QATConfig, calibrate


def main(folder: str, tokens: int) -> None:
    rank, world = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
    if world > 1:
        torch.distributed.init_process_group("gloo")
    model = AutoModelForCausalLM.from_pretrained(folder, quantization_config=QATConfig())
    rows = torch.randint(model.config.vocab_size, (tokens // 512, 512), generator=torch.manual_seed(0))
    has_bf16, start = bool(torch.cpu.get_capabilities().get("avx512_bf16")), time.perf_counter()
    with torch.autocast("cpu", torch.bfloat16, enabled=has_bf16):
        calibrate(model, rows.split(2)[rank::world], tokens)
    if rank == 0:
        print(time.perf_counter() - start)


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]))
